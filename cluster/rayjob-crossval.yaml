# The paper's 10 x 5 cross-validation, four folds to a GPU.
# docs/cluster.md says how to make the images and the Secret.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: sdoh-crossval
spec:
  entrypoint: >-
    python /home/ray/sdoh-ray/jobs/crossval.py s3://bucket/mimic.csv -o s3://bucket/cv-multilabel
    --preset paper-multilabel --folds 10 --repeats 5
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
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: sdoh-ray:gpu
                envFrom: [{secretRef: {name: sdoh-secrets}}]
                resources:
                  limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
