# The two-step model, with the gate on CPUs and Llama on GPUs: serve deploy serve/gpu.yaml
# It is also the `serveConfigV2` of a KubeRay RayService, as it stands. See docs/serving.md.
#
# It will not start on this address unless SDOH_API_KEY is in the environment of every Ray node.
# GPU nodes need the `vllm` extra, and HF_TOKEN for a gated base model that is not bundled.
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
      model: /mnt/shared/models/two-step # made by `sdoh cascade`; a path or URL that every node can read
      gpus: 1 # per labeller replica; of 80 GB each, an 8B model takes 1 and a 70B one takes 4
      timeout_s: 300 # long enough to wait for a labeller that is waking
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
          min_replicas: 0 # frees the GPUs after an idle hour; with 1, no request waits for a start
          initial_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 16
          upscale_delay_s: 15
          downscale_delay_s: 600
          downscale_to_zero_delay_s: 3600
