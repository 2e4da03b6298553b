# Kafka, two workers, the periodic trainer and Prometheus. See docs/guides/deployment.md.
x-nextpick: &nextpick
  restart: unless-stopped # a worker exits on any unexpected error, and recovers by starting again
  depends_on:
    kafka:
      condition: service_healthy
  environment:
    NEXTPICK_BROKERS: kafka:19092
    NEXTPICK_STORE: /store
    NEXTPICK_STATE_DIRECTORY: /state
    NEXTPICK_HTTP_TOKEN_FILE: /run/secrets/http_token
  secrets: [http_token]
  working_dir: /settings
  volumes:
    - store:/store
    - ./deploy/settings:/settings:ro

x-worker: &worker
  <<: *nextpick
  volumes:
    - store:/store
    - state:/state # the workers share it, so a partition that moves between them keeps its files
    - ./deploy/settings:/settings:ro
  stop_grace_period: 90s # must exceed the drain timeout: 13 s plus group_timeout
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
    interval: 10s
    start_period: 60s

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:9092:9092
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: HOST://:9092,CONTAINERS://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,CONTAINERS://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTAINERS:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 10s
      timeout: 20s
      retries: 12

  worker:
    <<: *worker
    build: { context: ., dockerfile: deploy/Dockerfile, target: worker }
    command: [worker, --http, "0.0.0.0:8000"]
    deploy:
      replicas: 2
    ports:
      - 127.0.0.1:8000-8003:8000

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: { context: ., dockerfile: deploy/Dockerfile, target: gpu-worker }
    command: [worker, --http, "0.0.0.0:8000", --device, cuda]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
    ports:
      - 127.0.0.1:8004:8000

  trainer:
    <<: *nextpick
    # To train on a GPU, use the target `trainer` and reserve a device, as gpu-worker does.
    build: { context: ., dockerfile: deploy/Dockerfile, target: cpu-trainer }
    command: [train, --every, 1h]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    secrets: [http_token]
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/chart/files/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

secrets:
  http_token:
    environment: NEXTPICK_HTTP_TOKEN

volumes:
  kafka:
  prometheus:
  state:
  store:
