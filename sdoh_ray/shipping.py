"""Send the driver's files to workers, which may have no shared disk and no way to the model hub."""

from collections.abc import Iterable
from pathlib import Path

import ray
from filelock import FileLock
from upath import UPath

from sdoh_ray.models.hub import Pretrained
from sdoh_ray.ray_cluster import check_visible, is_private
from sdoh_ray.storage import cache_home, cached, write_whole

SHIPPED_BYTES = 2 * 2**30  # anything larger must lie where workers can get it
_NEEDED = (".jinja", ".json", ".model", ".safetensors", ".txt")


def size_of(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in files)


class ShippedFiles:
    """Called in any worker, it returns a copy of a folder's files, kept under `name` in that node's cache."""

    def __init__(self, name: str, folder: Path, files: Iterable[Path]) -> None:
        self.name = name
        self.files = {path.relative_to(folder): ray.put(path.read_bytes()) for path in files}

    def __call__(self) -> Path:
        return cached(self.name, self._write)

    def _write(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(ray.get(content))


class ShippedBase:
    """Called in any worker, it copies what the driver has of a hub model into that node's hub cache."""

    def __init__(self, base: Pretrained, is_llm: bool) -> None:
        self.files: dict[Path, ray.ObjectRef] = {}
        if not base.revision:
            check_visible(base.name, "the base model")
        elif not is_private():
            snapshot = base.fetch(weights=not is_llm)  # an LLM's weights are fetched only where it runs
            files = [path for path in snapshot.iterdir() if path.suffix in _NEEDED]
            if size_of(files) <= SHIPPED_BYTES:
                self.files = {path.relative_to(snapshot.parents[2]): ray.put(path.read_bytes()) for path in files}

    def __call__(self) -> None:
        from huggingface_hub.constants import HF_HUB_CACHE

        for name, content in self.files.items():
            with FileLock(cache_home() / "hub.lock"):
                if not (path := UPath(HF_HUB_CACHE, name)).exists():
                    write_whole(path, ray.get(content))
