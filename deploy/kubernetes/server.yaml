# Callers post to http://streamnb-server/score. Put STREAMNB_HTTP_TOKEN in streamnb-secrets.
apiVersion: apps/v1
kind: Deployment
metadata: {name: streamnb-server}
spec:
  replicas: 2 # Each uses one core at most.
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: &role {app.kubernetes.io/component: server}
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
          args: [serve]
          # Requests still come until the Service has forgotten the pod.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
---
apiVersion: v1
kind: Service
metadata: {name: streamnb-server}
spec:
  selector: {app.kubernetes.io/component: server}
  ports:
    - {name: http, port: 80, targetPort: http}
