apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: streamnb}
spec:
  jobLabel: app.kubernetes.io/instance # The alert rules tell models apart by job.
  selector:
    matchLabels: {app.kubernetes.io/name: streamnb, app.kubernetes.io/instance: streamnb}
  podMetricsEndpoints:
    - {port: http, interval: 10s}
