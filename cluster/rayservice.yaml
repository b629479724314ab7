# The two-step model as in serve/gpu.yaml, at sdoh-serve-svc:8000. For CPUs, use serve/cpu.yaml and drop the GPU group.
# docs/cluster.md says how to make the images and the Secret.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: sdoh
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
      request_timeout_s: 360
    logging_config:
      enable_access_log: false
    applications:
      - name: sdoh
        route_prefix: /
        import_path: sdoh_ray.serving.app:build
        args:
          model: s3://bucket/models/two-step
          gpus: 1
          timeout_s: 300
        deployments:
          - name: Ingress
            autoscaling_config: {min_replicas: 1, max_replicas: 4, target_ongoing_requests: 16}
          - name: Gate
            autoscaling_config:
              min_replicas: 1
              max_replicas: 16
              target_ongoing_requests: 2
              upscale_delay_s: 2
              downscale_delay_s: 120
          - name: Labeller
            autoscaling_config:
              min_replicas: 0
              initial_replicas: 1
              max_replicas: 4
              target_ongoing_requests: 16
              upscale_delay_s: 15
              downscale_delay_s: 600
              downscale_to_zero_delay_s: 3600
  rayClusterConfig:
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
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: sdoh-ray:cpu
                envFrom: [{secretRef: {name: sdoh-secrets}}]
                resources:
                  limits: {cpu: "8", memory: 16Gi}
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
                  limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1", ephemeral-storage: 50Gi}
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
