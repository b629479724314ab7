# Score notes with `starter` on 128 cores. For an LLM labeller, add the GPU group of raycluster.yaml.
# docs/cluster.md says how to make the images and the Secret.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: sdoh-score
spec:
  entrypoint: >-
    python /home/ray/sdoh-ray/jobs/score.py s3://bucket/notes/ -o s3://bucket/scored
    --actors 128
  backoffLimit: 2 # each retry is a new cluster, which resumes from the object store
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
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
        replicas: 1
        minReplicas: 1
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
