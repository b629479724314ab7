"""Put a model's stages on a cluster: ship its folder, and size its actors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ray

from sdoh_ray.cascade import Cascade, Stage
from sdoh_ray.loading import load
from sdoh_ray.models.devices import has_gpu
from sdoh_ray.models.encoder import Encoder
from sdoh_ray.models.folder import CARD, fingerprint, own_files
from sdoh_ray.models.llm import Llm
from sdoh_ray.ray_cluster import Capacity, is_private, keep_to_own_gpus
from sdoh_ray.shipping import SHIPPED_BYTES, ShippedBase, ShippedFiles, size_of
from sdoh_ray.storage import cache_home

SLIVER = 0.001  # of a core: it fits beside any actors, but not on a head that takes no work


class ShippedModel:
    """Called in any worker, it opens the model, even if only the driver had the folder."""

    def __init__(self, model: Cascade) -> None:
        self.folder, self.fingerprint = model.folder, model.fingerprint
        self.precise = getattr(model.labeller, "precise", False)
        self.copy: ShippedFiles | None = None
        self.needs: list[Callable[[], object]] = []
        if is_private():
            return
        files = [path for path in model.folder.rglob("*") if path.is_file() and path.name != CARD]
        files = files if size_of(files) <= SHIPPED_BYTES else own_files(model.folder)
        self.copy = ShippedFiles(f"models/{self.fingerprint}-{len(files)}", model.folder, files)
        for stage in (*(gate.stage for gate in model.gates.values()), model.labeller):
            self.needs += _needs(stage)

    def __call__(self) -> Cascade:
        keep_to_own_gpus()
        for deliver in self.needs:
            deliver()
        if not self.copy or (self.folder.is_dir() and fingerprint(self.folder) == self.fingerprint):
            return load(self.folder, self.precise)
        return load(self.copy(), self.precise)


def _needs(stage: Stage) -> Iterator[Callable[[], object]]:
    """What a stage would otherwise download or build on every node."""
    if isinstance(stage, Encoder | Llm) and (base := stage.config.base) and not base.bundled(stage.folder).is_dir():
        yield ShippedBase(base, isinstance(stage, Llm))
    if isinstance(stage, Encoder) and not has_gpu():
        from sdoh_ray.models.onnx_runtime import exported

        folder = exported(stage.folder)
        if size_of(files := list(folder.iterdir())) <= SHIPPED_BYTES:
            yield ShippedFiles(folder.relative_to(cache_home()).as_posix(), folder, files)


@dataclass(frozen=True)
class Pool:
    size: int  # at first
    most: int  # as the cluster grows
    cpus: float
    gpus: float = 0

    @classmethod
    def on_cpus(cls, capacity: Capacity, size: int | None = None) -> "Pool":
        """An actor per core. Each books less than a core, so that one stays free for the tasks that read."""
        cores = max(1, capacity.smallest_node("CPU"))
        first = size or max(1, int(capacity.now("CPU")))
        capacity.check(first, "CPU", 1, "actors")
        return cls(first, size or int(capacity.most("CPU")), max(SLIVER, round((cores - 1) / cores - 0.01, 4)))

    @classmethod
    def for_labeller(cls, model: Cascade, capacity: Capacity) -> "Pool | None":
        """A pool of its own for a labeller on GPUs, and for an LLM anywhere. Else it joins the gates' actors."""
        labeller = model.labeller
        if not capacity.most("GPU"):
            size = max(1, int(capacity.now("CPU") // 2))
            return cls(size, max(size, int(capacity.most("CPU") // 2)), SLIVER) if isinstance(labeller, Llm) else None
        gpus = labeller.gpus_needed(capacity.gpu_bytes()) if isinstance(labeller, Llm) else 1
        capacity.check(1, "GPU", gpus, "labeller")
        now = max(1, int(sum(node.get("GPU", 0) // gpus for node in capacity.nodes)))
        return cls(now, capacity.holds("GPU", gpus), 0, gpus)

    def options(self) -> dict[str, Any]:
        """Arguments for `map_batches`. Work starts with the first actor, and survives the loss of others."""
        return {
            "compute": ray.data.ActorPoolStrategy(
                min_size=1, initial_size=self.size, max_size=self.most, max_tasks_in_flight_per_actor=2
            ),
            "num_cpus": self.cpus,
            "num_gpus": self.gpus,
            "batch_format": "pyarrow",
        }
