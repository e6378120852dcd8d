# Reads the lag from Kafka, so that it is seen even when no scorer is there to report it.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: streamnb-scorer}
spec:
  scaleTargetRef: {name: streamnb-scorer}
  minReplicaCount: 2
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Every change rebalances the group, so a short burst is not worth one.
        scaleUp: {stabilizationWindowSeconds: 60}
        scaleDown: {stabilizationWindowSeconds: 600}
  triggers:
    - type: kafka
      metadata:
        bootstrapServersFromEnv: STREAMNB_BOOTSTRAP
        consumerGroup: streamnb.scorer
        topic: streamnb.events
        offsetResetPolicy: earliest
        version: "2.1.0" # The oldest protocol that Kafka 4 still speaks.
        lagThreshold: "50000" # Waiting events for each scorer.
        excludePersistentLag: "true" # More scorers cannot help a partition that is stuck.
