import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.rabbitmq.client.Channel;
import com.zaxxer.hikari.*;
import jakarta.jms.JMSException;
import jakarta.jms.MessageConsumer;
import jakarta.jms.Session;
import java.net.URI;
import java.util.*;
import java.util.concurrent.*;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.ActiveMQMessageConsumer;
import org.apache.camel.*;
import org.apache.camel.builder.RouteBuilder;
import org.apache.camel.component.jms.*;
import org.apache.camel.component.kafka.KafkaConstants;
import org.apache.camel.component.kafka.consumer.KafkaManualCommit;
import org.apache.camel.component.springrabbit.*;
import org.apache.camel.impl.DefaultCamelContext;
import org.apache.camel.model.ProcessorDefinition;
import org.apache.camel.processor.aggregate.GroupedExchangeAggregationStrategy;
import org.springframework.amqp.core.MessageProperties;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;
import org.springframework.amqp.rabbit.core.RabbitTemplate;

/**
 * Camel, moving batches and acknowledging each after its write. A line of input, [source, destination, batch size,
 * consumers], starts a route; an empty line stops it. The JVM stays, so that later routes find it warm.
 */
@SuppressWarnings("unchecked")
public class Routes extends RouteBuilder {
    static final ObjectMapper JSON = new ObjectMapper();
    static final ThreadLocal<Boolean> RAN_DRY = new ThreadLocal<>();

    final JsonNode source, destination;
    final int batch, consumers;
    final List<AutoCloseable> opened = new ArrayList<>();

    Routes(JsonNode line) {
        source = line.get(0);
        destination = line.get(1);
        batch = line.get(2).asInt();
        consumers = line.get(3).asInt();
    }

    public static void main(String[] args) throws Exception {
        for (var input = new Scanner(System.in); input.hasNextLine(); System.out.println("stopped")) {
            var routes = new Routes(JSON.readTree(input.nextLine()));
            try (var camel = new DefaultCamelContext()) {
                camel.setStreamCaching(false);
                camel.getShutdownStrategy().setTimeout(5);
                camel.addRoutes(routes);
                camel.start();
                input.nextLine();
            }
            for (var resource : routes.opened) resource.close();
        }
        System.exit(0);
    }

    @Override
    public void configure() {
        // Or the next batch's acknowledgement would cover a failed one.
        onException(Exception.class).process(e -> {
            e.getProperty(Exchange.EXCEPTION_CAUGHT, Exception.class).printStackTrace();
            Runtime.getRuntime().halt(1);
        });
        switch (source.get("kind").asText()) {
            case "activemq" -> fromActiveMQ();
            case "rabbitmq" -> fromRabbitMQ();
            default -> fromKafka();
        }
    }

    /** Camel's JMS consumer has no batches. This container leaves acknowledging to the route, and says when to flush. */
    static class Container extends org.springframework.jms.listener.DefaultMessageListenerContainer {
        @Override
        protected void commitIfNecessary(Session session, jakarta.jms.Message message) {}

        @Override
        protected jakarta.jms.Message receiveMessage(MessageConsumer consumer) throws JMSException {
            var message = super.receiveMessage(consumer);
            RAN_DRY.set(((ActiveMQMessageConsumer) consumer).getMessageSize() == 0);
            return message;
        }
    }

    void fromActiveMQ() {
        String[] login = url(source).getUserInfo().split(":");
        var factory = new ActiveMQConnectionFactory(login[0], login[1], source.get("openwire").asText());
        factory.getPrefetchPolicy().setQueuePrefetch(2 * batch);
        var jms = JmsComponent.jmsComponentClientAcknowledge(factory);
        jms.setConsumerType(ConsumerType.Custom);
        jms.setMessageListenerContainerFactory(endpoint -> new Container());
        getContext().addComponent("jms", jms);
        // A batch belongs to one session, and is written on its thread, so the acknowledgement covers nothing else.
        write(from("jms:" + name(source) + "?cacheLevelName=CACHE_CONSUMER&receiveTimeout=100&disableReplyTo=true"
                + "&concurrentConsumers=" + consumers)
                .process(e -> e.setProperty("session", Thread.currentThread().getName()))
                .process(e -> e.setProperty("jms", e.getIn(JmsMessage.class).getJmsMessage()))
                .aggregate(exchangeProperty("session"), new GroupedExchangeAggregationStrategy())
                .completionSize(batch).completionPredicate(e -> RAN_DRY.get()))
                .process(e -> last(e).getProperty("jms", jakarta.jms.Message.class).acknowledge());
    }

    void fromRabbitMQ() {
        getContext().getComponent("spring-rabbitmq", SpringRabbitMQComponent.class).setConnectionFactory(rabbit(source));
        // One writer, so that batches are acknowledged in order; it works while the next ones are read.
        var writer = Executors.newSingleThreadExecutor();
        opened.add(writer::shutdown);
        write(from("spring-rabbitmq:default?queues=" + name(source) + "&autoDeclare=false&acknowledgeMode=MANUAL"
                + "&disableReplyTo=true&prefetchCount=" + 4 * batch + "&concurrentConsumers=" + consumers)
                .process(e -> e.setProperty("channel", channel(e).getChannelNumber()))
                .aggregate(exchangeProperty("channel"), new GroupedExchangeAggregationStrategy())
                .completionSize(batch).completionTimeout(20).completionTimeoutCheckerInterval(10).executorService(writer))
                .process(e -> channel(last(e)).basicAck(
                        last(e).getIn().getHeader(SpringRabbitMQConstants.DELIVERY_TAG, Long.class), true));
    }

    void fromKafka() {
        write(from(kafka(source) + "&groupId=queue-bridge." + name(source) + "&autoOffsetReset=earliest&batching=true"
                + "&maxPollRecords=" + batch + "&pollTimeoutMs=20&consumersCount=" + consumers
                + "&autoCommitEnable=false&allowManualCommit=true"
                + "&keyDeserializer=org.apache.kafka.common.serialization.StringDeserializer"
                + "&valueDeserializer=org.apache.kafka.common.serialization.ByteArrayDeserializer"
                + "&additionalProperties.receive.buffer.bytes=-1"))
                .process(e -> {
                    var latest = new HashMap<Object, Exchange>();
                    for (var one : batch(e)) latest.put(one.getIn().getHeader(KafkaConstants.PARTITION), one);
                    for (var one : latest.values()) {
                        one.getIn().getHeader(KafkaConstants.MANUAL_COMMIT, KafkaManualCommit.class).commit();
                    }
                });
    }

    /** Adds the steps that make a batch durable at the destination. */
    ProcessorDefinition<?> write(ProcessorDefinition<?> route) {
        route.process(e -> e.setProperty("batch", e.getIn().getBody()));
        return switch (destination.get("kind").asText()) {
            case "postgres" -> toPostgres(route);
            case "rabbitmq" -> toRabbitMQ(route);
            default -> route.to(kafka(destination) + "&batchWithIndividualHeaders=true&requestRequiredAcks=all"
                    + "&producerBatchSize=262144&lingerMs=2&recordMetadata=false&sendBufferBytes=-1"
                    + "&valueSerializer=org.apache.kafka.common.serialization.ByteArraySerializer");
        };
    }

    ProcessorDefinition<?> toPostgres(ProcessorDefinition<?> route) {
        var url = url(destination);
        var config = new HikariConfig();
        config.setJdbcUrl("jdbc:postgresql://" + url.getHost() + ":" + url.getPort() + url.getPath());
        config.addDataSourceProperty("reWriteBatchedInserts", "true");
        config.setUsername(url.getUserInfo().split(":")[0]);
        config.setPassword(url.getUserInfo().split(":")[1]);
        config.setMaximumPoolSize(consumers);
        var pool = new HikariDataSource(config);
        opened.add(pool);
        getContext().getRegistry().bind("pool", pool);
        return route.process(e -> {
            var rows = new ArrayList<List<Object>>();
            for (var one : batch(e)) rows.add(List.of(JSON.writeValueAsString(headers(one)), body(one)));
            e.getIn().setBody(rows);
        }).to("sql:INSERT INTO copies (parameters, body) VALUES (#, #)?batch=true&dataSource=#pool");
    }

    /** Camel's own producer waits for each confirmation in turn; its template can wait for a whole batch. */
    ProcessorDefinition<?> toRabbitMQ(ProcessorDefinition<?> route) {
        var factory = rabbit(destination);
        factory.setPublisherConfirmType(CachingConnectionFactory.ConfirmType.SIMPLE);
        var template = new RabbitTemplate(factory);
        return route.process(e -> template.invoke(channel -> {
            for (var one : batch(e)) {
                var properties = new MessageProperties();
                properties.setHeaders(headers(one));
                channel.send("", name(destination), new org.springframework.amqp.core.Message(body(one), properties));
            }
            channel.waitForConfirmsOrDie(60_000);
            return null;
        }));
    }

    CachingConnectionFactory rabbit(JsonNode end) {
        var factory = new CachingConnectionFactory(url(end));
        opened.add(factory::destroy);
        return factory;
    }

    static Map<String, Object> headers(Exchange exchange) {
        var headers = new HashMap<String, Object>();
        exchange.getIn().getHeaders().forEach((name, value) -> {
            if (value instanceof byte[] bytes) headers.put(name, new String(bytes));
            else if (value instanceof String || value instanceof Number || value instanceof Boolean) headers.put(name, value);
        });
        return headers;
    }

    static byte[] body(Exchange exchange) {
        return exchange.getIn().getBody(byte[].class);
    }

    static List<Exchange> batch(Exchange exchange) {
        return exchange.getProperty("batch", List.class);
    }

    static Exchange last(Exchange exchange) {
        return batch(exchange).get(batch(exchange).size() - 1);
    }

    static Channel channel(Exchange exchange) {
        return exchange.getProperty(SpringRabbitMQConstants.CHANNEL, Channel.class);
    }

    static String kafka(JsonNode end) {
        return "kafka:" + name(end) + "?brokers=" + url(end).getAuthority();
    }

    static String name(JsonNode end) {
        return end.get("name").asText();
    }

    static URI url(JsonNode end) {
        return URI.create(end.get("url").asText());
    }
}
