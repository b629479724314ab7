"""Features for training: computed once, in Ray Data actor pools, and cached."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from upath import UPath

from sdoh_ray.features import catalogue
from sdoh_ray.features.cache import KEY, Cache, hashes
from sdoh_ray.features.extractor import Extractor, Resource
from sdoh_ray.models.encoder import FeatureConfig, FeatureSpan
from sdoh_ray.ray_cluster import Capacity, check_visible, connect, quieten
from sdoh_ray.storage import cache_home, check_lasting

_BLOCK = 256
_MEMORY_PER_BYTE = 4  # allowed for each byte of a resource on disk: a MedCAT pack can take gigabytes


@dataclass(frozen=True)
class Features:
    """Several features of the same distinct texts."""

    texts: list[str]
    configs: dict[str, FeatureConfig]
    marks: dict[str, catalogue.Marks]
    vectors: dict[str, np.ndarray]  # by concept
    computed: dict[str, int]  # by resource key: the texts that the cache lacked

    def select(self, names: Sequence[str]) -> tuple[list[FeatureConfig], dict[str, list[FeatureSpan]]]:
        """Some of the features as a training job takes them."""
        chosen = [self.configs[name] for name in dict.fromkeys(names)]
        if not chosen:
            return [], {}
        return chosen, dict(zip(self.texts, catalogue.as_spans(chosen, self.marks, self.vectors), strict=True))


def check(names: Sequence[str], resources: Mapping[str, str]) -> None:
    """Stop now for an unknown feature, or a missing extra or resource. This needs no Ray."""
    catalogue.open_extractors(names, resources)


def featurize(
    texts: Sequence[str],
    names: Sequence[str],
    resources: Mapping[str, str],
    folder: UPath | None = None,
    on_progress: Callable[[str, int, int], None] = lambda key, done, total: None,
) -> Features:
    """The named features of one or more texts. Only what the cache in `folder` lacks is computed."""
    home = folder or UPath(cache_home(), "features")
    extractors = catalogue.open_extractors(names, resources)
    computed = {}

    def extract(key: str, inputs: list[str]) -> pa.Table:
        cache = Cache(home / f"{key}-{extractors[key].version}", inputs)
        missing = cache.missing()
        computed[key] = 0
        if missing:
            with connect():
                check_lasting(home)
                for part in _on_actors(extractors[key], missing):
                    cache.add(part)
                    computed[key] += len(part)
                    on_progress(key, computed[key], len(missing))
        return cache.table()

    distinct = list(dict.fromkeys(texts))
    tables = {key: extract(key, distinct) for key in extractors if key != "cui_model"}
    marks = {name: catalogue.marks_of(name, tables) for name in names}
    concepts = catalogue.labels_in(marks.get("cui", []))
    vectors = catalogue.vectors_of(concepts, extract("cui_model", concepts)) if concepts else {}
    configs = {name: catalogue.describe(name, extractors) for name in names}
    return Features(distinct, configs, marks, vectors, computed)


def _on_actors(extractor: Extractor, texts: list[str]) -> Iterator[pa.Table]:
    """One extractor's rows, in any order, from an actor per core."""
    import ray

    resource = replace(extractor.resource, digest=extractor.digest)
    if Path(resource.name).is_absolute():
        check_visible(resource.name, f"the resource {resource.key},")
    blocks = [pa.table({"text": texts[start : start + _BLOCK]}) for start in range(0, len(texts), _BLOCK)]
    capacity = Capacity.of_cluster()
    capacity.check(1, "CPU", 1, "actor")
    memory = _MEMORY_PER_BYTE * sum(path.stat().st_size for path in extractor.files())
    actors = max(1, int(min(len(blocks), capacity.most("CPU"), capacity.most("memory") // memory)))

    dataset = quieten(ray.data.from_arrow(blocks))
    yield from dataset.map_batches(
        _Extracting,
        fn_constructor_args=[resource],
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=1,
        compute=ray.data.ActorPoolStrategy(
            min_size=1, initial_size=actors, max_size=actors, max_tasks_in_flight_per_actor=2
        ),
    ).iter_batches(batch_size=None, batch_format="pyarrow")


class _Extracting:
    def __init__(self, resource: Resource) -> None:
        self.resource = resource

    @cached_property
    def extractor(self) -> Extractor:
        """Opened under the first batch, from where an error reaches the driver whole."""
        return catalogue.open_extractor(self.resource)

    def __call__(self, batch: pa.Table) -> pa.Table:
        texts = batch["text"].to_pylist()
        return self.extractor(texts).add_column(0, KEY, hashes(texts))
