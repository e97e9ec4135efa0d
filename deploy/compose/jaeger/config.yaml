# Written by `muster deploy`, which replaces it. Keep your changes in a file of your own.
service:
  extensions:
  - jaeger_storage
  - jaeger_query
  - healthcheckv2
  pipelines:
    traces:
      receivers:
      - otlp
      processors:
      - batch
      exporters:
      - jaeger_storage_exporter
extensions:
  jaeger_storage:
    backends:
      recent:
        memory:
          max_traces: 20000
  jaeger_query:
    storage:
      traces: recent
    http:
      endpoint: 0.0.0.0:16686
  healthcheckv2:
    use_v2: true
    http:
      endpoint: 0.0.0.0:13133
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317
      http:
        endpoint: 0.0.0.0:4318
processors:
  batch: {}
exporters:
  jaeger_storage_exporter:
    trace_storage: recent
