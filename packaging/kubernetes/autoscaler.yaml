# Adds replicas of client.yaml while they want more cores than they hold. The metric comes from
# ../prometheus/rules.yaml, through ../prometheus/adapter.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: memcached
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: memcached}
  minReplicas: 1
  maxReplicas: 10
  metrics:
    # The count of replicas is multiplied by this. It is 0 when no core is lacking.
    - type: External
      external:
        metric:
          name: arachne_core_shortage
          selector:
            # The program's name, as "arachne-arbiter status" shows it.
            matchLabels: {name: memcached}
        target: {type: Value, value: "1"}
    # The higher proposal wins, so this decides when replicas can go.
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 80}
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 30
