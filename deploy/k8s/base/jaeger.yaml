# Written by `muster deploy`, which replaces it. Keep your changes in a file of your own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jaeger
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: jaeger
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: jaeger
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: jaeger
      containers:
      - name: jaeger
        image: jaegertracing/jaeger:2.23.0
        args:
        - --config
        - /etc/jaeger/config.yaml
        env:
        - name: GOMEMLIMIT
          value: 819MiB
        ports:
        - name: otlp
          containerPort: 4318
        - name: otlp-grpc
          containerPort: 4317
        - name: ui
          containerPort: 16686
        - name: health
          containerPort: 13133
        livenessProbe:
          httpGet:
            path: /status
            port: health
          periodSeconds: 5
          timeoutSeconds: 3
          failureThreshold: 12
        readinessProbe:
          httpGet:
            path: /status
            port: health
          periodSeconds: 5
          timeoutSeconds: 3
          failureThreshold: 2
        resources:
          requests:
            cpu: 100m
            memory: 256Mi
          limits:
            memory: 1Gi
        volumeMounts:
        - name: config
          mountPath: /etc/jaeger
          readOnly: true
        - name: tmp
          mountPath: /tmp
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
      volumes:
      - name: config
        configMap:
          name: jaeger
      - name: tmp
        emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: jaeger
spec:
  selector:
    app.kubernetes.io/name: jaeger
  ports:
  - name: otlp
    port: 4318
  - name: otlp-grpc
    port: 4317
  - name: ui
    port: 16686
