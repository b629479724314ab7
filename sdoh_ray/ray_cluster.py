"""Join a Ray cluster or start a private one, and learn what it can give."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from unittest.mock import patch

from sdoh_ray.errors import UserError, first_line

if TYPE_CHECKING:
    from ray.data import Dataset

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ENVIRONMENT = {
    "RAY_BACKEND_LOG_LEVEL": os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal"),
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",  # a checkpoint waits for the next check
}
_PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this binds Ray to loopback
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process per run, for nodes that a cloud may take back
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` would upload the working folder, notes and all
}
_PRIVATE = "sdoh_private"  # a resource that marks such a cluster


def cluster_address(address: str | None) -> str | None:
    """The cluster that the user named, if any. `local` asks for a private one even for a small input."""
    return address or os.environ.get("RAY_ADDRESS") or None


@contextmanager
def connect(address: str | None = None) -> Iterator[None]:
    """Be connected to Ray, quietly. A private instance listens on loopback and contacts nothing."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    address = cluster_address(address) or "local"
    with patch.dict(os.environ, _ENVIRONMENT | (_PRIVATE_ENVIRONMENT if address == "local" else {})):
        with _stderr_closed():
            import ray
        logging.disable(logging.CRITICAL)  # Ray's libraries reset their loggers' levels whenever they start
        try:
            with _stderr_closed():
                _start_private() if address == "local" else _join(address)
            with patch("ray._private.worker._worker_logs_enabled", False):  # notices of retries, on stdout
                yield
        except Exception as error:
            raise _user_error_in(error) or error from None
        finally:
            ray.shutdown()
            logging.disable(logging.NOTSET)


@contextmanager
def _stderr_closed() -> Iterator[None]:
    """Ray's C++ core writes notices straight to the descriptor as it starts."""
    saved = os.dup(2)
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _start_private() -> None:
    import ray
    from ray._private import node, ray_constants

    # The API server asks cloud metadata addresses about this machine, whatever the settings say. Nothing
    # here needs it, nor the autoscaler's monitor, and Ray has no option to leave either out.
    with (
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(node.Node, "start_api_server"),
        patch.object(node.Node, "start_monitor"),
    ):
        ray.init("local", resources={_PRIVATE: 1}, include_dashboard=False, log_to_driver=False)


def _join(address: str) -> None:
    import ray
    from ray._private.services import find_node_ids

    try:
        if "://" in address:  # the jobs API, or Ray Client, under which Ray Data does not run
            raise ValueError("it is not a head's HOST:6379")
        if not find_node_ids():  # Ray would wait a minute for one
            raise ValueError("no Ray node runs on this machine")
        ray.init(address, log_to_driver=False)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(
            f"Cannot join the Ray cluster at {address} ({first_line(error)}). Run this on one of its nodes, "
            "with RAY_AUTH_TOKEN set, or submit it with `ray job submit`."
        ) from None


def _user_error_in(error: BaseException) -> UserError | None:
    """The user's mistake that a worker raised, out of Ray's wrappers."""
    pending: list = [error]
    seen = set()
    while pending:
        inner = pending.pop()
        if isinstance(inner, UserError) and not hasattr(inner, "cause"):  # Ray's wrapper poses as one too
            return inner
        if inner is not None and id(inner) not in seen:
            seen.add(id(inner))
            pending += [inner.__cause__, inner.__context__, getattr(inner, "cause", None)]
            pending += getattr(inner, "worker_failures", {}).values()
            pending += [given for given in inner.args if isinstance(given, BaseException)]  # of an actor's start
    return None


def quieten(dataset: "Dataset") -> "Dataset":
    """No progress bars of Ray's, and a worker's error arrives as it was raised."""
    dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
    dataset.context.raise_original_map_exception = True
    return dataset


def keep_to_own_gpus() -> None:
    """In a worker that was given no GPU, hide the node's: they are other workers'."""
    import ray

    if not ray.get_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def is_private() -> bool:
    import ray

    return _PRIVATE in ray.cluster_resources()


@dataclass(frozen=True)
class Capacity:
    """The resources of each node that is up, and of each that the autoscaler may come to have."""

    nodes: list[dict[str, float]]
    possible: list[dict[str, float]]

    @classmethod
    def of_cluster(cls) -> "Capacity":
        import ray

        from sdoh_ray.node_groups import possible_nodes

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        on_head = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})
        return cls(nodes, nodes if is_private() else ray.get(on_head(possible_nodes).remote()) or nodes)

    def now(self, resource: str) -> float:
        return sum(node.get(resource, 0) for node in self.nodes)

    def most(self, resource: str) -> float:
        return max(self.now(resource), sum(node.get(resource, 0) for node in self.possible))

    def smallest_node(self, resource: str) -> float:
        return min((node[resource] for node in self.nodes + self.possible if node.get(resource)), default=0)

    def gpu_bytes(self) -> int | None:
        """The memory of the smallest GPU. It is unknown until a node with one is up."""
        import ray

        if not self.now("GPU"):
            return None
        kinds = {
            next((key for key in node if key.startswith("accelerator_type:")), None)
            for node in self.nodes
            if node.get("GPU")
        }
        ask = ray.remote(num_cpus=0, num_gpus=0.001, max_calls=1)(_gpu_bytes)
        return min(ray.get([ask.options(resources={kind: 0.001} if kind else None).remote() for kind in kinds]))

    def holds(self, resource: str, each: float) -> int:
        """How many workers of one size fit, when the cluster is at its largest."""
        return int(max(sum(node.get(resource, 0) // each for node in nodes) for nodes in (self.nodes, self.possible)))

    def check(self, count: int, resource: str, each: float, what: str) -> None:
        """Stop now if Ray would wait for ever to place `count` workers."""
        if (fits := self.holds(resource, each)) < count:
            raise UserError(
                f"This needs {count} {what} of {each:g} {resource} each, and the cluster can hold {fits}. "
                "Ask for fewer, or add nodes."
            )


def check_visible(uri: str, what: str) -> None:
    """Stop now unless every node that takes work can see a path."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if is_private():
        return
    exists = ray.remote(num_cpus=0)(_exists)
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in nodes]
    answers = [exists.options(scheduling_strategy=place).remote(uri) for place in places]
    if not nodes:  # this starts a first worker, to stand for the others
        Capacity.of_cluster().check(1, "CPU", 1, "worker")
        answers = [exists.options(num_cpus=1).remote(uri)]
    for address, answer in ray.get(answers):
        if not answer:
            raise UserError(
                f"The node {address} cannot see {what} {uri}. Put it on a mount that every node has, "
                "or on an object store that every node has credentials for."
            )


def _gpu_bytes() -> int:
    import torch

    return torch.cuda.get_device_properties(0).total_memory


def _exists(uri: str) -> tuple[str, bool]:
    import ray

    from sdoh_ray.storage import locate

    try:
        return ray.util.get_node_ip_address(), locate(uri).exists()
    except (UserError, OSError):
        return ray.util.get_node_ip_address(), False
