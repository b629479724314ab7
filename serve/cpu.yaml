# The service on CPUs: serve deploy serve/cpu.yaml
# It is also the `serveConfigV2` of a KubeRay RayService, as it stands. See docs/serving.md.
#
# It will not start on this address unless SDOH_API_KEY is in the environment of every Ray node.
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000
  request_timeout_s: 120
logging_config:
  enable_access_log: false
applications:
  - name: sdoh
    route_prefix: /
    import_path: sdoh_ray.serving.app:build
    args:
      model: starter # or a path or URL that every node can read
      gpus: 0
      timeout_s: 60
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
          min_replicas: 1
          max_replicas: 16
          target_ongoing_requests: 2
          upscale_delay_s: 2
          downscale_delay_s: 120
