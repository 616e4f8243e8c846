# The servers that the tests share, published on loopback only. scripts/brokers
# uses this file where a Docker engine answers; its ports are repeated in
# internal/testbroker/compose.go.
name: mq-test

x-health: &health
  interval: 2s
  timeout: 10s
  retries: 90

x-rocketmq: &rocketmq
  # Local processes run 5.5.1, from Apache's jars.
  image: apache/rocketmq:${ROCKETMQ_VERSION:-5.5.0}
  stop_grace_period: 60s

services:
  nsq:
    image: nsqio/nsq:v1.3.0
    command: /nsqd --broadcast-address=127.0.0.1 --tcp-address=:18150 --http-address=:18151
    ports:
      - "127.0.0.1:18150:18150"
      - "127.0.0.1:18151:18151"
    healthcheck:
      <<: *health
      test: wget -q -O /dev/null http://127.0.0.1:18151/ping

  rabbit:
    image: rabbitmq:${RABBITMQ_VERSION:-4.2.5}-management
    hostname: rabbit
    environment:
      RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS: +sbwt none +sbwtdcpu none +sbwtdio none
    volumes:
      - ./internal/testbroker/config/rabbitmq.conf:/etc/rabbitmq/conf.d/20-mq.conf:ro
    ulimits:
      nofile: 65536
    stop_grace_period: 60s
    ports:
      - "127.0.0.1:18672:5672"
      - "127.0.0.1:18673:15672"
    healthcheck:
      <<: *health
      # Not rabbitmq-diagnostics: run as root too early, it leaves a cookie that the server cannot read.
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/5672"]

  namesrv:
    <<: *rocketmq
    command: sh mqnamesrv
    environment:
      JAVA_OPT_EXT: -Xms128m -Xmx128m -Xmn64m
    ports:
      - "127.0.0.1:18876:9876"
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/9876"]

  rocket:
    <<: *rocketmq
    depends_on:
      namesrv:
        condition: service_healthy
    # The broker advertises its own address, so its port is the same on both sides.
    command:
      - sh
      - -c
      - |
        cat /mq/rocketmq.properties /mq/rocketmq-quick.properties >/tmp/broker.properties
        printf '%s\n' brokerName=b0 namesrvAddr=namesrv:9876 brokerIP1=127.0.0.1 listenPort=18911 >>/tmp/broker.properties
        exec sh mqbroker -c /tmp/broker.properties
    environment:
      JAVA_OPT_EXT: -Xms256m -Xmx1g -Xmn128m
    volumes:
      - ./internal/testbroker/config:/mq:ro
    ports:
      - "127.0.0.1:18911:18911"
    healthcheck:
      <<: *health
      # Healthy once the name server has a route to it.
      test: sh mqadmin topicRoute -n namesrv:9876 -t TBW102 | grep -q 18911
      timeout: 30s

  nats:
    image: nats:2.15.3-alpine
    command: --jetstream --store_dir /data --http_port 8222
    ports:
      - "127.0.0.1:18222:4222"
    healthcheck:
      <<: *health
      test: wget -q -O /dev/null http://127.0.0.1:8222/healthz

  kafka:
    image: apache/kafka:4.4.0
    # The broker advertises its own address, so its port is the same on both sides.
    environment:
      KAFKA_NODE_ID: 0
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 0@127.0.0.1:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: PLAINTEXT://:18092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://127.0.0.1:18092
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    ulimits:
      nofile: 65536
    stop_grace_period: 60s
    ports:
      - "127.0.0.1:18092:18092"
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/18092"]

  postgres:
    image: postgres:15.14
    command: postgres -c max_connections=300
    environment:
      POSTGRES_USER: mq
      POSTGRES_PASSWORD: mq-test-password
    ports:
      - "127.0.0.1:18432:5432"
    healthcheck:
      <<: *health
      test: pg_isready -h 127.0.0.1 -U mq

  mariadb:
    image: mariadb:10.11.14
    command: --max-connections=300
    environment:
      MARIADB_RANDOM_ROOT_PASSWORD: "1"
    volumes:
      - ./internal/testbroker/config/mariadb.sql:/docker-entrypoint-initdb.d/mq.sql:ro
    ports:
      - "127.0.0.1:18306:3306"
    healthcheck:
      <<: *health
      test: healthcheck.sh --connect --innodb_initialized
