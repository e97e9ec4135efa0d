# Written by `muster deploy`, which replaces it. Keep your changes in a file of your own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: muster-brief
resources:
- ../base
- scalers.yaml
patches:
- target:
    kind: Deployment
    name: researcher
  patch: "[{\"op\": \"remove\", \"path\": \"/spec/replicas\"}]"
- target:
    kind: Deployment
    name: writer
  patch: "[{\"op\": \"remove\", \"path\": \"/spec/replicas\"}]"
- target:
    kind: Deployment
    name: reviewer
  patch: "[{\"op\": \"remove\", \"path\": \"/spec/replicas\"}]"
- target:
    kind: Deployment
    name: leader
  patch: "[{\"op\":\"add\",\"path\":\"/spec/template/spec/containers/0/env/-\",\"value\":{\"name\":\"MUSTER_OPEN_PRIORITY_LANES\",\"value\":\"1\"}}]"
