apiVersion: apps/v1
kind: Deployment
metadata: {name: streamnb-scorer}
spec:
  # scaling.yaml owns the number of replicas. Without it, set `replicas` here.
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: &role {app.kubernetes.io/component: scorer}
  template:
    metadata:
      labels: *role
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *role}
      containers:
        - name: streamnb
          args: [run, --role, scorer]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: streamnb-scorer}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # A scorer that waits for a model must not block a drain.
  selector:
    matchLabels: {app.kubernetes.io/component: scorer}
