# Written by `muster deploy`, which replaces it. Keep your changes in a file of your own.
apiVersion: v1
kind: Namespace
metadata:
  name: muster-brief
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
