# Test brokers, on loopback only. Log in as bridge / bridge-secret.
# tests/brokers starts each service as a project of its own and sets the variables; `docker compose up` needs none.

x-health: &health
  interval: 2s
  timeout: 20s
  retries: 60

x-tls: &tls
  depends_on:
    certificates:
      condition: service_completed_successfully

x-environment: &environment
  BROKER_HOST: 0.0.0.0
  BROKER_CERTS: /certs

services:
  certificates:
    image: postgres:18.1 # for its openssl
    entrypoint: [sh, /certificates.sh, /certs]
    volumes:
      - ./tests/brokers/config/certificates.sh:/certificates.sh:ro
      - ${BROKER_CERTS:-certs}:/certs

  postgres:
    image: postgres:18.1
    command: [postgres, -c, max_connections=300]
    environment:
      POSTGRES_USER: bridge
      POSTGRES_PASSWORD: bridge-secret
      POSTGRES_INITDB_ARGS: --encoding=UTF8 --locale=C
    ports:
      - 127.0.0.1:${POSTGRES_PORT:-5432}:5432
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, bridge]

  activemq:
    <<: *tls
    image: apache/activemq:6.3.2
    command: [activemq, console, "xbean:/config/activemq.xml"]
    environment:
      <<: *environment
      ACTIVEMQ_OPTS: -Xms512m -Xmx2g
    volumes:
      - ./tests/brokers/config/activemq.xml:/config/activemq.xml:ro
      - ${BROKER_CERTS:-certs}:/certs:ro
    ports:
      - 127.0.0.1:${ACTIVEMQ_PORT:-61613}:61613
      - 127.0.0.1:${ACTIVEMQ_TLS_PORT:-61612}:61612
      - 127.0.0.1:${ACTIVEMQ_OPENWIRE_PORT:-61616}:61616
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/61613"]

  artemis:
    <<: *tls
    image: apache/activemq-artemis:2.40.0
    environment:
      <<: *environment
      ARTEMIS_USER: bridge
      ARTEMIS_PASSWORD: bridge-secret
      ARTEMIS_TLS_PORT: 61612
      EXTRA_ARGS: --nio --no-web --no-autotune
    volumes:
      - ./tests/brokers/config/artemis.properties:/var/lib/artemis-instance/etc-override/broker.properties:ro
      - ${BROKER_CERTS:-certs}:/certs:ro
    ports:
      - 127.0.0.1:${ARTEMIS_PORT:-61623}:61616
      - 127.0.0.1:${ARTEMIS_TLS_PORT:-61622}:61612
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/61616"]

  rabbitmq:
    <<: *tls
    image: rabbitmq:4.2.5
    hostname: rabbitmq # the data folder is named after the host
    environment:
      <<: *environment
      RABBITMQ_PORT: 5672
      RABBITMQ_TLS_PORT: 5671
    volumes:
      - ./tests/brokers/config/rabbitmq.conf:/etc/rabbitmq/rabbitmq.conf:ro
      - ./tests/brokers/config/rabbitmq.plugins:/etc/rabbitmq/enabled_plugins:ro
      - ${BROKER_CERTS:-certs}:/certs:ro
    ports:
      - 127.0.0.1:${RABBITMQ_PORT:-5672}:5672
      - 127.0.0.1:${RABBITMQ_TLS_PORT:-5671}:5671
    healthcheck:
      <<: *health
      # Not rabbitmq-diagnostics: run as root before the server is up, it leaves a cookie the server cannot read.
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/5672"]

  kafka:
    <<: *tls
    image: apache/kafka:4.4.0
    # Kafka tells clients its address, so the ports are the same inside and outside.
    environment:
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAIN://:${KAFKA_PORT:-9092},TLS://:${KAFKA_TLS_PORT:-9093},SASL://:${KAFKA_SASL_PORT:-9094},CONTROLLER://127.0.0.1:9099
      KAFKA_ADVERTISED_LISTENERS: PLAIN://127.0.0.1:${KAFKA_PORT:-9092},TLS://127.0.0.1:${KAFKA_TLS_PORT:-9093},SASL://127.0.0.1:${KAFKA_SASL_PORT:-9094}
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9099
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes:
      - ./tests/brokers/config/kafka.properties:/mnt/shared/config/server.properties:ro
      - ${BROKER_CERTS:-certs}:/certs:ro
    ports:
      - 127.0.0.1:${KAFKA_PORT:-9092}:${KAFKA_PORT:-9092}
      - 127.0.0.1:${KAFKA_TLS_PORT:-9093}:${KAFKA_TLS_PORT:-9093}
      - 127.0.0.1:${KAFKA_SASL_PORT:-9094}:${KAFKA_SASL_PORT:-9094}
    healthcheck:
      <<: *health
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "127.0.0.1:${KAFKA_PORT:-9092}", --list]

volumes:
  certs:
