FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /opt/queue-bridge && /opt/queue-bridge/bin/pip install --no-cache-dir /source

FROM python:3.13-slim
# tini collects the processes that tasks leave behind.
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home queue-bridge && install -d -o queue-bridge /data
COPY --from=build /opt/queue-bridge /opt/queue-bridge
ENV PATH=/opt/queue-bridge/bin:$PATH
USER 10001
# Holds bridge.toml, the tasks and, with the default store, bridge.db.
WORKDIR /data
ENTRYPOINT ["tini", "--", "queue-bridge"]
CMD ["run"]
