"""Run training jobs on Ray Train."""

import json
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray import train
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from upath import UPath

from sdoh_ray.errors import require
from sdoh_ray.ray_cluster import Capacity, check_visible, is_private
from sdoh_ray.shipping import ShippedBase
from sdoh_ray.storage import is_local, locate, write_whole
from sdoh_ray.training.job import Job
from sdoh_ray.training.memory import check_plan
from sdoh_ray.training.settings import LlmSettings, Settings

MODEL = "model"  # in a run's last checkpoint, beside RESULT
RESULT = "result.json"

Test = Callable[[Job, UPath], dict[str, Any]]  # run on the new model by its worker, and added to the result


@dataclass(frozen=True)
class Workers:
    count: int
    cpus: float
    gpus: float

    @classmethod
    def fitting(cls, settings: Settings, count: int, runs: int = 1) -> "Workers":
        """Share the cluster's cores among the workers of `runs` runs at once."""
        capacity = Capacity.of_cluster()
        gpus = settings.gpus_per_worker if capacity.most("GPU") else 0
        if gpus:
            gpus = gpus if count == 1 else 1  # NCCL refuses two workers of a run on one GPU
            capacity.check(count, "GPU", gpus, "workers")
            return cls(count, min(1, capacity.most("CPU") * gpus / capacity.most("GPU")), gpus)
        capacity.check(count, "CPU", 0.5, "workers")
        cpus = min(capacity.smallest_node("CPU"), capacity.most("CPU") / (count * runs))
        while cpus >= 1 and sum(node.get("CPU", 0) // int(cpus) for node in capacity.possible) < count:
            cpus -= 1
        return cls(count, int(cpus) or (1 if capacity.most("CPU") >= count else 0.5), 0)

    def plan(self, job: Job) -> str | None:
        """For an LLM, the memory that each worker will need. Stops if it has less."""
        if not (isinstance(job.settings, LlmSettings) and job.settings.is_trained):
            return None
        if job.settings.is_sharded(self.count):
            require("deepspeed", "deepspeed")
        capacity = Capacity.of_cluster()
        if self.gpus:
            gpu = capacity.gpu_bytes()
            return check_plan(job, job.settings, self.count, "GPUs", gpu and gpu * self.gpus)
        memory = sum(node.get("memory", 0) for node in capacity.nodes if node.get("CPU"))
        return check_plan(job, job.settings, self.count, "CPU workers", memory / self.count)

    @property
    def at_once(self) -> int:
        """How many runs of this size the cluster holds."""
        resource, each = ("GPU", self.gpus) if self.gpus else ("CPU", self.cpus)
        return max(1, int(Capacity.of_cluster().most(resource) / (each * self.count)))


def claim_storage(storage: UPath) -> None:
    """Make the checkpoint folder, and check that the workers share it."""
    marker = storage / f".driver-{os.getpid()}-{time.time_ns()}"
    write_whole(marker, b"")
    try:
        check_visible(str(marker), "the checkpoint folder's file")
    finally:
        marker.unlink()


class Supplies:
    """What a job reads besides its data. Called in a worker, it returns the job as it can run there."""

    def __init__(self, job: Job) -> None:
        self.base = job.base and ShippedBase(job.base, isinstance(job.settings, LlmSettings))
        self.paths = {}  # in full, since workers have another working folder
        for key in ("template", "adapter"):
            if (name := getattr(job.settings, key, None)) and (path := locate(name)).exists():
                self.paths[key] = str(path)
                check_visible(str(path), f"the {key}")

    def __call__(self, job: Job) -> Job:
        if self.base:
            self.base()
        return replace(job, settings=job.settings.model_copy(update=self.paths))


def run(
    job: Job,
    supplies: Supplies,
    workers: Workers,
    storage: UPath,
    progress: Queue | None = None,
    test: Test | None = None,
) -> UPath:
    """Train, and return the last checkpoint. The same job takes up its earlier checkpoints in `storage`."""
    name = job.key(workers.count)
    trainer = _LeanTrainer(
        _train_in_worker,
        # By reference, because Ray Train logs its config.
        train_loop_config={"job": ray.put((job, supplies)), "cpus": workers.cpus, "progress": progress, "test": test},
        torch_config=_NoRendezvous() if is_private() or workers.count == 1 else TorchConfig(),
        scaling_config=train.ScalingConfig(
            num_workers=workers.count,
            use_gpu=workers.gpus > 0,
            resources_per_worker={"CPU": workers.cpus, "GPU": workers.gpus},
        ),
        run_config=train.RunConfig(
            name=name,
            storage_path=storage.path,
            storage_filesystem=None if is_local(storage) else _arrow_filesystem(storage),
            checkpoint_config=train.CheckpointConfig(num_to_keep=1),
            failure_config=train.FailureConfig(max_failures=3),
            # Ray Train starts CUDA before any code of ours runs, and leaves other workers' GPUs visible.
            worker_runtime_env={"env_vars": {} if workers.gpus else {"CUDA_VISIBLE_DEVICES": ""}},
        ),
    )
    result = trainer.fit()
    return storage / name / Path(result.checkpoint.path).name


def _arrow_filesystem(path: UPath) -> Any:
    from pyarrow.fs import FSSpecHandler, PyFileSystem

    return PyFileSystem(FSSpecHandler(path.fs))


@contextmanager
def relay(show: Callable[[dict], None]) -> Iterator[Queue]:
    """A queue whose messages are shown in this process."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    messages = Queue(
        actor_options={"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1, "scheduling_strategy": here}
    )

    def pump() -> None:
        while (message := messages.get()) is not None:
            show(message)

    thread = threading.Thread(target=pump, daemon=True)
    thread.start()
    yield messages
    messages.put(None)
    thread.join()


class _LeanTrainer(TorchTrainer):
    """Leaves out two helper processes of Ray Train's, whose start is a large part of a small fold's time.

    No job here has a Ray Dataset. A private cluster ends with its driver, so nothing needs cleaning up,
    and the cleaner would wait for an API server that is not there.
    """

    def _create_default_callbacks(self) -> list:
        unneeded = {"DatasetsCallback", *["PlacementGroupCleanerCallback"] * is_private()}
        return [each for each in super()._create_default_callbacks() if type(each).__name__ not in unneeded]


class _NoRendezvous(TorchConfig):
    """Torch's rendezvous server listens on every interface. Workers on one machine meet by a file instead."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend


class _FileBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        if len(worker_group) > 1:
            self.folder = tempfile.TemporaryDirectory()
            worker_group.execute(_meet, f"file://{self.folder.name}/rendezvous")


def _meet(url: str) -> None:
    from torch import cuda, distributed

    context = train.get_context()
    rank, workers = context.get_world_rank(), context.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(workers))
    distributed.init_process_group("nccl" if cuda.is_available() else "gloo", url, rank=rank, world_size=workers)


def _train_in_worker(config: dict[str, Any]) -> None:
    import torch

    from sdoh_ray.training.loop import State, fit

    torch.set_num_threads(max(1, int(config["cpus"])))
    is_first = train.get_context().get_world_rank() == 0
    shown_at = 0.0

    def on_step(state: State) -> None:
        nonlocal shown_at
        if is_first and config["progress"] is not None and time.monotonic() - shown_at > 0.5:
            config["progress"].put(asdict(state))
            shown_at = time.monotonic()

    def on_checkpoint(folder: Path) -> None:
        train.report({}, train.Checkpoint.from_directory(folder) if any(folder.iterdir()) else None)

    checkpoint = train.get_checkpoint()
    with tempfile.TemporaryDirectory() as scratch:
        resume = Path(checkpoint.to_directory(f"{scratch}/resume")) if checkpoint else None
        if resume and (resume / RESULT).exists():
            return
        final = Path(scratch, "final")
        final.mkdir()
        job, supplies = ray.get(config["job"])
        job = supplies(job)
        state = fit(job, final / MODEL, resume, on_checkpoint, on_step)
        if is_first:
            tested = config["test"](job, UPath(final / MODEL)) if config["test"] else {}
            (final / RESULT).write_text(json.dumps(asdict(state) | tested))
        on_checkpoint(final)
