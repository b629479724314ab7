# A standing cluster for `ray job submit`. Its CPU and GPU groups grow from nothing.
# docs/cluster.md says how to make the images and the Secret.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: sdoh
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {idleTimeoutSeconds: 300}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0"} # it runs drivers, and takes no other work
    template:
      spec:
        containers:
          - name: head
            image: sdoh-ray:cpu
            envFrom: [{secretRef: {name: sdoh-secrets}}]
            resources:
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: sdoh-ray:cpu
              envFrom: [{secretRef: {name: sdoh-secrets}}]
              resources:
                limits: {cpu: "16", memory: 32Gi}
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: sdoh-ray:gpu
              envFrom: [{secretRef: {name: sdoh-secrets}}]
              resources:
                limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "4", ephemeral-storage: 250Gi}
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
