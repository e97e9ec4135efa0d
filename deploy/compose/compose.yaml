# Written by `muster deploy`, which replaces it. Keep your changes in a file of your own.
services:
  nats:
    image: ${NATS_IMAGE:-nats:2.15-alpine}
    entrypoint:
    - nats-server
    - --config
    - /etc/nats/nats.conf
    deploy:
      resources:
        limits:
          memory: 10240M
    environment:
      GOMEMLIMIT: 8192MiB
    stop_signal: SIGUSR2
    stop_grace_period: 60s
    volumes:
    - ./nats:/etc/nats:ro
    - nats:/data
    ports:
    - 127.0.0.1:${NATS_PORT:-4222}:4222
    healthcheck:
      test:
      - CMD
      - wget
      - -q
      - -O
      - /dev/null
      - http://127.0.0.1:8222/healthz
      interval: 5s
      timeout: 3s
      start_period: 30s
    restart: unless-stopped
    read_only: true
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
  jaeger:
    image: ${JAEGER_IMAGE:-jaegertracing/jaeger:2.23.0}
    command:
    - --config
    - /etc/jaeger/config.yaml
    deploy:
      resources:
        limits:
          memory: 1024M
    environment:
      GOMEMLIMIT: 819MiB
    volumes:
    - ./jaeger:/etc/jaeger:ro
    ports:
    - 127.0.0.1:${JAEGER_PORT:-16686}:16686
    restart: unless-stopped
    read_only: true
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
  leader:
    image: brief:latest
    command:
    - muster
    - start
    - leader
    deploy:
      replicas: 2
      resources:
        limits:
          memory: 512M
    environment:
      NATS_URL: nats://nats:4222
      NATS_NKEY: /run/secrets/identity.key
      MUSTER_KEY_FILE: /run/secrets/identity.key
      MUSTER_LOG_FORMAT: json
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
      MUSTER_HTTP_ADDR: 0.0.0.0:9090
      MUSTER_BROKER_REPLICAS: "1"
    secrets:
    - source: leader-key
      target: /run/secrets/identity.key
    - source: identities
      target: /app/identities.toml
    healthcheck:
      test:
      - CMD
      - muster-probe
      - "9090"
      interval: 5s
      timeout: 3s
      start_period: 30s
    stop_grace_period: 45s
    init: true
    tmpfs:
    - /tmp
    restart: unless-stopped
    read_only: true
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    depends_on:
    - nats
  web:
    image: brief:latest
    command:
    - muster
    - serve
    - --listen
    - 0.0.0.0:8080
    deploy:
      replicas: 1
      resources:
        limits:
          memory: 512M
    environment:
      MUSTER_TOKEN: ${MUSTER_TOKEN?set it in .env}
      NATS_URL: nats://nats:4222
      NATS_NKEY: /run/secrets/identity.key
      MUSTER_KEY_FILE: /run/secrets/identity.key
      MUSTER_LOG_FORMAT: json
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
      MUSTER_JAEGER_URL: http://localhost:${JAEGER_PORT:-16686}
    secrets:
    - source: web-key
      target: /run/secrets/identity.key
    - source: identities
      target: /app/identities.toml
    healthcheck:
      test:
      - CMD
      - muster-probe
      - "8080"
      interval: 5s
      timeout: 3s
      start_period: 30s
    stop_grace_period: 45s
    init: true
    tmpfs:
    - /tmp
    restart: unless-stopped
    read_only: true
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    depends_on:
    - nats
    ports:
    - 127.0.0.1:${WEB_PORT:-8080}:8080
  researcher:
    image: brief:latest
    command:
    - muster
    - start
    - researcher
    deploy:
      replicas: 1
      resources:
        limits:
          memory: 512M
    environment:
      NATS_URL: nats://nats:4222
      NATS_NKEY: /run/secrets/identity.key
      MUSTER_KEY_FILE: /run/secrets/identity.key
      MUSTER_LOG_FORMAT: json
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
      MUSTER_HTTP_ADDR: 0.0.0.0:9090
    secrets:
    - source: researcher-key
      target: /run/secrets/identity.key
    - source: identities
      target: /app/identities.toml
    healthcheck:
      test:
      - CMD
      - muster-probe
      - "9090"
      interval: 5s
      timeout: 3s
      start_period: 30s
    stop_grace_period: 45s
    init: true
    tmpfs:
    - /tmp
    restart: unless-stopped
    read_only: true
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    depends_on:
    - nats
  writer:
    image: brief:latest
    command:
    - muster
    - start
    - writer
    deploy:
      replicas: 1
      resources:
        limits:
          memory: 512M
    environment:
      MUSTER_API_KEY: null
      MUSTER_BASE_URL: null
      MUSTER_MODEL: null
      MUSTER_PROVIDER: null
      NATS_URL: nats://nats:4222
      NATS_NKEY: /run/secrets/identity.key
      MUSTER_KEY_FILE: /run/secrets/identity.key
      MUSTER_LOG_FORMAT: json
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
      MUSTER_HTTP_ADDR: 0.0.0.0:9090
    secrets:
    - source: writer-key
      target: /run/secrets/identity.key
    - source: identities
      target: /app/identities.toml
    healthcheck:
      test:
      - CMD
      - muster-probe
      - "9090"
      interval: 5s
      timeout: 3s
      start_period: 30s
    stop_grace_period: 45s
    init: true
    tmpfs:
    - /tmp
    restart: unless-stopped
    read_only: true
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    depends_on:
    - nats
  reviewer:
    image: brief:latest
    command:
    - muster
    - start
    - reviewer
    deploy:
      replicas: 1
      resources:
        limits:
          memory: 512M
    environment:
      MUSTER_API_KEY: null
      MUSTER_BASE_URL: null
      MUSTER_MODEL: null
      MUSTER_PROVIDER: null
      NATS_URL: nats://nats:4222
      NATS_NKEY: /run/secrets/identity.key
      MUSTER_KEY_FILE: /run/secrets/identity.key
      MUSTER_LOG_FORMAT: json
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
      MUSTER_HTTP_ADDR: 0.0.0.0:9090
    secrets:
    - source: reviewer-key
      target: /run/secrets/identity.key
    - source: identities
      target: /app/identities.toml
    healthcheck:
      test:
      - CMD
      - muster-probe
      - "9090"
      interval: 5s
      timeout: 3s
      start_period: 30s
    stop_grace_period: 45s
    init: true
    tmpfs:
    - /tmp
    restart: unless-stopped
    read_only: true
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    depends_on:
    - nats
secrets:
  identities:
    file: ./.muster/identities.toml
  leader-key:
    file: ./.muster/leader.key
  web-key:
    file: ./.muster/web.key
  researcher-key:
    file: ./.muster/researcher.key
  writer-key:
    file: ./.muster/writer.key
  reviewer-key:
    file: ./.muster/reviewer.key
volumes:
  nats: {}
