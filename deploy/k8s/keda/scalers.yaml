# Written by `muster deploy`, which replaces it. Keep your changes in a file of your own.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: researcher
spec:
  scaleTargetRef:
    name: researcher
  minReplicaCount: 1
  maxReplicaCount: 10
  triggers:
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: researcher~any~high
      lagThreshold: "8"
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: researcher~any
      lagThreshold: "8"
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: researcher~any~low
      lagThreshold: "8"
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: researcher~question~1~high
      lagThreshold: "8"
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: researcher~question~1
      lagThreshold: "8"
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: researcher~question~1~low
      lagThreshold: "8"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: writer
spec:
  scaleTargetRef:
    name: writer
  minReplicaCount: 1
  maxReplicaCount: 10
  triggers:
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: writer~any~high
      lagThreshold: "8"
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: writer~any
      lagThreshold: "8"
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: writer~any~low
      lagThreshold: "8"
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: writer~assignment~1~high
      lagThreshold: "8"
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: writer~assignment~1
      lagThreshold: "8"
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: writer~assignment~1~low
      lagThreshold: "8"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: reviewer
spec:
  scaleTargetRef:
    name: reviewer
  minReplicaCount: 1
  maxReplicaCount: 10
  triggers:
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: reviewer~any~high
      lagThreshold: "8"
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: reviewer~any
      lagThreshold: "8"
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: reviewer~any~low
      lagThreshold: "8"
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: reviewer~draft~1~high
      lagThreshold: "8"
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: reviewer~draft~1
      lagThreshold: "8"
  - type: nats-jetstream
    metadata:
      natsServerMonitoringEndpoint: nats-nodes.muster-brief.svc:8222
      account: MUSTER
      stream: muster_brief_inbox
      consumer: reviewer~draft~1~low
      lagThreshold: "8"
