"""A cascade whose labeller runs on a cluster, for the commands that score a list of sentences."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa

from sdoh_ray.cascade import Cascade
from sdoh_ray.ray_cluster import Capacity, cluster_address, connect, quieten

_BLOCK = 2048


@contextmanager
def on_cluster(model: Cascade, address: str | None) -> Iterator[Cascade]:
    """The model as it is, unless the user named a cluster."""
    model.prepare()
    if not cluster_address(address):
        yield model
        return
    with connect(address):
        yield replace(model, labeller=_RemoteLabeller(model))


class _RemoteLabeller:
    def __init__(self, model: Cascade) -> None:
        self.model = model
        self.folder = model.labeller.folder
        self.labels = model.labeller.labels
        self.thresholds = model.labeller.thresholds

    def prepare(self) -> None:
        """Each actor prepares its own machine."""

    def scores(self, sentences: pa.Array) -> np.ndarray:
        import ray

        from sdoh_ray.batch.placement import Pool, ShippedModel

        table = pa.table({"index": np.arange(len(sentences)), "sentence": sentences})
        blocks = ray.data.from_arrow(
            [table.take(part) for part in np.array_split(table["index"].to_numpy(), 1 + len(table) // _BLOCK)]
        )
        quieten(blocks)
        capacity = Capacity.of_cluster()
        pool = Pool.for_labeller(self.model, capacity) or Pool.on_cpus(capacity)
        scored = blocks.map_batches(_Labelling, fn_constructor_args=[ShippedModel(self.model)], **pool.options())
        rows = pa.concat_tables(scored.iter_batches(batch_size=None, batch_format="pyarrow")).sort_by("index")
        return np.column_stack(rows.columns[1:])


class _Labelling:
    def __init__(self, open_model: Callable[[], Cascade]) -> None:
        self.labeller = open_model().labeller

    def __call__(self, batch: pa.Table) -> pa.Table:
        scores = self.labeller.scores(batch["sentence"].combine_chunks())
        return pa.table({"index": batch["index"]} | {str(i): column for i, column in enumerate(scores.T)})
