"""The Serve application: Ingress -> Gate -> Labeller, and how each is placed and scaled."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import BaseModel, Field
from ray import serve

from sdoh_ray.batch.placement import Pool
from sdoh_ray.cascade import Cascade
from sdoh_ray.loading import load
from sdoh_ray.ray_cluster import Capacity, is_private
from sdoh_ray.serving.access import check_proxy, key_digest
from sdoh_ray.serving.api import RETRY_SECONDS
from sdoh_ray.serving.ingress import Ingress
from sdoh_ray.serving.stages import Gate, Labeller

# No replica blocks its event loop for long, so Serve can do without two threads and their hand-overs.
ONE_LOOP = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0", "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0"}
_MOST_REPLICAS = 64


class Arguments(BaseModel, extra="forbid"):
    """The `args` of a Serve config file."""

    model: str = "starter"  # or a path or URL that every node can read
    gpus: float | None = Field(default=None, ge=0)  # per labeller replica; by default, as `sdoh score` would choose
    timeout_s: float = Field(default=60, gt=0)


def build(arguments: Arguments) -> serve.Application:
    """The `import_path` of a config file. This process soon ends, so replicas open the model by its name."""
    return application(load(arguments.model), partial(load, arguments.model), arguments)


def application(model: Cascade, open_model: Callable[[], Cascade], arguments: Arguments) -> serve.Application:
    digest = key_digest()
    check_proxy(digest)  # each ingress replica checks again
    capacity = Capacity.of_cluster()
    cores = max(1, int(capacity.most("CPU")))
    gpus, labellers = arguments.gpus or 0, cores
    if arguments.gpus is None and (pool := Pool.for_labeller(model, capacity)):
        gpus, labellers = pool.gpus, pool.size
    if gpus:
        labellers = int(capacity.most("GPU") // gpus)

    deployment = partial(_deployment, timeout_s=arguments.timeout_s)
    # Half a core each lets either stage spread over every core, whichever has the work.
    gate = deployment(Gate, cores, target=2, num_cpus=0.5)
    labeller = deployment(Labeller, labellers, target=16 if gpus else 2, num_cpus=0.5, num_gpus=gpus)
    ingress = deployment(Ingress, cores // 4, target=16, queue=64, num_cpus=0)
    return ingress.bind(
        gate.bind(open_model, model.fingerprint),
        # With a machine to itself, the first labeller uses all of it and does not wait for more replicas.
        labeller.bind(open_model, model.fingerprint, threads=cores if is_private() else 1),
        gate_call=4096 if "screen" in model.gates else 256,
        fingerprint=model.fingerprint,
        key_digest=digest,
        timeout_s=arguments.timeout_s,
    )


def _deployment(kind: type, replicas: int, target: int, timeout_s: float, queue: int = 1024, **resources: float) -> Any:
    return serve.deployment(
        kind,
        autoscaling_config={
            "min_replicas": 1,
            "max_replicas": min(max(replicas, 1), _MOST_REPLICAS),
            "target_ongoing_requests": target,
            "look_back_period_s": 15,
            "upscale_delay_s": 2,
            "downscale_delay_s": 120,
        },
        max_ongoing_requests=64,
        max_queued_requests=queue,
        backpressure_config={"retry_after_s": RETRY_SECONDS},
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=timeout_s + 5,
        logging_config={"enable_access_log": False},
        ray_actor_options={**resources, "runtime_env": {"env_vars": ONE_LOOP}},
    )
