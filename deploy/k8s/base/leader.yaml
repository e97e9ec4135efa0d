# Written by `muster deploy`, which replaces it. Keep your changes in a file of your own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: leader
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: leader
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: leader
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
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
            app.kubernetes.io/name: leader
      containers:
      - name: muster
        image: brief:latest
        command:
        - muster
        - start
        - leader
        env:
        - name: NATS_URL
          value: nats://nats:4222
        - name: NATS_NKEY
          value: /run/secrets/identity.key
        - name: MUSTER_KEY_FILE
          value: /run/secrets/identity.key
        - name: MUSTER_LOG_FORMAT
          value: json
        - name: OTEL_EXPORTER_OTLP_ENDPOINT
          value: http://jaeger:4318
        - name: MUSTER_HTTP_ADDR
          value: 0.0.0.0:9090
        - name: MUSTER_BROKER_REPLICAS
          value: "3"
        ports:
        - name: http
          containerPort: 9090
        livenessProbe:
          httpGet:
            path: /healthz
            port: http
          periodSeconds: 5
          timeoutSeconds: 3
          failureThreshold: 12
        readinessProbe:
          httpGet:
            path: /readyz
            port: http
          periodSeconds: 5
          timeoutSeconds: 3
          failureThreshold: 2
        resources:
          requests:
            cpu: 100m
            memory: 128Mi
          limits:
            memory: 512Mi
        volumeMounts:
        - name: key
          mountPath: /run/secrets/identity.key
          subPath: identity.key
          readOnly: true
        - name: identities
          mountPath: /app/identities.toml
          subPath: identities.toml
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
      - name: key
        secret:
          secretName: leader-identity
          items:
          - key: identity.key
            path: identity.key
          defaultMode: 288
      - name: identities
        configMap:
          name: identities
      - name: tmp
        emptyDir: {}
      terminationGracePeriodSeconds: 45
      shareProcessNamespace: true
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: leader
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: leader
