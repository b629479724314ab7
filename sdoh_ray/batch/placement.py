"""Put a model's stages on a cluster: ship its folder, and size its actors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from sdoh_ray.cascade import Cascade
from sdoh_ray.loading import load
from sdoh_ray.models.folder import CARD, fingerprint, own_files
from sdoh_ray.models.llm import Llm
from sdoh_ray.ray_cluster import Capacity, is_private, keep_to_own_gpus
from sdoh_ray.storage import cached

_SHIPPED_BYTES = 2 * 2**30  # a larger bundle must lie where workers can see it


class ShippedModel:
    """Called in any worker, it opens the model, even if only the driver had the folder."""

    def __init__(self, model: Cascade) -> None:
        self.folder, self.fingerprint = model.folder, model.fingerprint
        files = [path for path in model.folder.rglob("*") if path.is_file() and path.name != CARD]
        if is_private():
            files = []
        elif sum(path.stat().st_size for path in files) > _SHIPPED_BYTES:
            files = own_files(model.folder)
        self.files = {path.relative_to(model.folder): ray.put(path.read_bytes()) for path in files}

    def __call__(self) -> Cascade:
        keep_to_own_gpus()
        if not self.files or (self.folder.is_dir() and fingerprint(self.folder) == self.fingerprint):
            return load(self.folder)
        return load(cached(f"models/{self.fingerprint}-{len(self.files)}", self._write))

    def _write(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(ray.get(content))


@dataclass(frozen=True)
class Pool:
    size: int
    cpus: float
    gpus: float = 0

    @classmethod
    def on_cpus(cls, capacity: Capacity, size: int | None = None) -> "Pool":
        """An actor per core. Each books less than a core, so that one stays free for the tasks that read."""
        cores = max(1, capacity.smallest_node("CPU"))
        pool = cls(size or max(1, int(capacity.now("CPU"))), round((cores - 1) / cores - 5e-5, 4) if cores > 1 else 0)
        capacity.check(pool.size, "CPU", 1, "actors")
        return pool

    @classmethod
    def for_labeller(cls, model: Cascade, capacity: Capacity) -> "Pool | None":
        """A pool of its own for a labeller on GPUs, and for an LLM anywhere. Else it joins the gates' actors."""
        labeller = model.labeller
        if not capacity.most("GPU"):
            return cls(max(1, int(capacity.now("CPU") // 2)), 0) if isinstance(labeller, Llm) else None
        gpus = labeller.gpus_needed(capacity.gpu_bytes()) if isinstance(labeller, Llm) else 1
        capacity.check(1, "GPU", gpus, "labeller")
        return cls(max(1, int(sum(node.get("GPU", 0) // gpus for node in capacity.nodes))), 0, gpus)

    def options(self) -> dict[str, Any]:
        """Arguments for `map_batches`. Work starts with the first actor, and survives the loss of others."""
        return {
            "compute": ray.data.ActorPoolStrategy(
                min_size=1, initial_size=self.size, max_size=self.size, max_tasks_in_flight_per_actor=2
            ),
            "num_cpus": self.cpus,
            "num_gpus": self.gpus,
            "batch_format": "pyarrow",
        }
