# Written by `muster deploy`, which replaces it. Keep your changes in a file of your own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: muster-brief
resources:
- namespace.yaml
- nats.yaml
- jaeger.yaml
- leader.yaml
- web.yaml
- agents/researcher.yaml
- agents/writer.yaml
- agents/reviewer.yaml
configMapGenerator:
- name: identities
  files:
  - .muster/identities.toml
- name: nats
  files:
  - nats/nats.conf
  - nats/permissions.conf
  - nats/users.conf
- name: jaeger
  files:
  - jaeger/config.yaml
secretGenerator:
- name: nats-routes
  envs:
  - .muster/nats.env
- name: leader-identity
  files:
  - identity.key=.muster/leader.key
  envs:
  - .muster/leader.env
- name: web-identity
  files:
  - identity.key=.muster/web.key
  envs:
  - .muster/web.env
- name: researcher-identity
  files:
  - identity.key=.muster/researcher.key
  envs:
  - .muster/researcher.env
- name: writer-identity
  files:
  - identity.key=.muster/writer.key
  envs:
  - .muster/writer.env
- name: reviewer-identity
  files:
  - identity.key=.muster/reviewer.key
  envs:
  - .muster/reviewer.env
