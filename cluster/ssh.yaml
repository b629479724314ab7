# Machines that have Docker and that you reach by SSH: ray up cluster/ssh.yaml
# Each needs /etc/sdoh-ray.env, with RAY_AUTH_TOKEN and your other secrets. See docs/cluster.md.
cluster_name: sdoh
provider:
  type: local
  head_ip: 10.0.0.10 # addresses on a private network
  worker_ips: [10.0.0.11, 10.0.0.12]
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/sdoh-cluster # it is copied to the head, so make one for this cluster alone
docker:
  image: sdoh-ray:cpu
  worker_image: sdoh-ray:cpu # or sdoh-ray:gpu
  container_name: sdoh
  pull_before_run: false
  run_options: [--env-file=/etc/sdoh-ray.env, --ulimit=nofile=65536:65536]
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
