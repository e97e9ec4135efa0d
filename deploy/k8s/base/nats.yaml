# Written by `muster deploy`, which replaces it. Keep your changes in a file of your own.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: nats
spec:
  serviceName: nats-nodes
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: nats
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nats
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
            app.kubernetes.io/name: nats
      containers:
      - name: nats
        image: nats:2.15-alpine
        command:
        - nats-server
        - --config
        - /etc/nats/nats.conf
        env:
        - name: GOMEMLIMIT
          value: 8192MiB
        - name: POD_NAME
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        - name: ROUTE_PASSWORD
          valueFrom:
            secretKeyRef:
              name: nats-routes
              key: ROUTE_PASSWORD
        - name: ROUTE_0
          value: nats://route:$(ROUTE_PASSWORD)@nats-0.nats-nodes:6222
        - name: ROUTE_1
          value: nats://route:$(ROUTE_PASSWORD)@nats-1.nats-nodes:6222
        - name: ROUTE_2
          value: nats://route:$(ROUTE_PASSWORD)@nats-2.nats-nodes:6222
        ports:
        - name: client
          containerPort: 4222
        - name: cluster
          containerPort: 6222
        - name: monitor
          containerPort: 8222
        startupProbe:
          httpGet:
            path: /healthz
            port: monitor
          periodSeconds: 5
          timeoutSeconds: 3
          failureThreshold: 180
        livenessProbe:
          httpGet:
            path: /healthz?js-enabled-only=true
            port: monitor
          periodSeconds: 5
          timeoutSeconds: 3
          failureThreshold: 12
        readinessProbe:
          httpGet:
            path: /healthz?js-server-only=true
            port: monitor
          periodSeconds: 5
          timeoutSeconds: 3
          failureThreshold: 2
        lifecycle:
          preStop:
            exec:
              command:
              - nats-server
              - --signal
              - ldm=1
        resources:
          requests:
            cpu: 250m
            memory: 512Mi
          limits:
            memory: 10Gi
        volumeMounts:
        - name: config
          mountPath: /etc/nats
          readOnly: true
        - name: data
          mountPath: /data
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
      volumes:
      - name: config
        configMap:
          name: nats
      terminationGracePeriodSeconds: 60
  volumeClaimTemplates:
  - metadata:
      name: data
    spec:
      accessModes:
      - ReadWriteOnce
      resources:
        requests:
          storage: 10Gi
---
apiVersion: v1
kind: Service
metadata:
  name: nats
spec:
  selector:
    app.kubernetes.io/name: nats
  ports:
  - name: client
    port: 4222
---
apiVersion: v1
kind: Service
metadata:
  name: nats-nodes
spec:
  selector:
    app.kubernetes.io/name: nats
  ports:
  - name: client
    port: 4222
  - name: cluster
    port: 6222
  - name: monitor
    port: 8222
  clusterIP: None
  publishNotReadyAddresses: true
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nats
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: nats
