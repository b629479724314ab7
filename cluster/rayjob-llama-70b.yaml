# The paper's 70B fine-tune, with ZeRO-3 over two nodes of four 80 GB GPUs.
# docs/cluster.md says how to make the images and the Secret.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: sdoh-llama-70b
spec:
  entrypoint: >-
    python /home/ray/sdoh-ray/jobs/train.py s3://bucket/mimic.csv -o s3://bucket/llama-70b
    --preset llama-70b --set method=generative --splits s3://bucket/splits --workers 8
  runtimeEnvYAML: |
    env_vars:
      HF_HUB_DOWNLOAD_TIMEOUT: "120"
      NCCL_DEBUG: WARN
      PYTORCH_ALLOC_CONF: expandable_segments:True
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
      - groupName: gpu
        replicas: 2
        minReplicas: 2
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
