apiVersion: apps/v1
kind: Deployment
metadata: {name: streamnb-learner}
spec:
  replicas: 2 # One learns and the other stands by.
  selector:
    matchLabels: &role {app.kubernetes.io/component: learner}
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
          args: [run, --role, learner]
