"""Scoring on Ray Data."""

import os
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import ray
from ray.data import Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata

from sdoh_ray.batch.placement import Pool, ShippedModel
from sdoh_ray.batch.steps import Scorer, flatten
from sdoh_ray.cascade import Cascade
from sdoh_ray.data.files import Source, column_key
from sdoh_ray.data.notes import BLOCK_CHARACTERS, NOTES, Reading, as_note, read_notes
from sdoh_ray.errors import UserError
from sdoh_ray.loading import load
from sdoh_ray.ray_cluster import Capacity, quieten

_TASK_BYTES = 16 * 2**20  # small files share a read task, up to this much
_TASK_FILES = 2000
_LABELLER_NOTES = 512  # a batch of this many notes holds enough passed sentences to fill a GPU


def score_dataset(notes: Dataset, model: str | os.PathLike | Cascade = "starter", **columns: str) -> Dataset:
    """A Dataset of notes to one of findings. `columns` may name `text_column`, `id_column` and so on.

    A note that cannot be scored stops the run, since a Dataset of findings has no place to list it.
    """
    model = model if isinstance(model, Cascade) else load(model)
    model.prepare()
    reading = Reading(**columns)  # type: ignore[arg-type]
    checked = notes.map_batches(_as_notes, fn_args=[reading], batch_format="pyarrow", num_cpus=0.1)
    checked = checked.repartition(target_num_rows_per_block=200)
    return score_blocks(checked, model).map_batches(_findings, batch_format="pyarrow", num_cpus=0.1)


def score_blocks(notes: Dataset, model: Cascade, whole: bool = False, actors: int | None = None) -> Dataset:
    """Tables of `NOTES` through both steps."""
    capacity = Capacity.of_cluster()
    shipped = ShippedModel(model)
    own_pool = Pool.for_labeller(model, capacity)
    notes = notes.map_batches(
        Scorer,
        fn_constructor_kwargs={"open_model": shipped, "whole": whole, "labeller": own_pool is None},
        **Pool.on_cpus(capacity, actors).options(),
    )
    if own_pool is None:
        return notes
    return notes.map_batches(
        Scorer,
        fn_constructor_kwargs={"open_model": shipped, "gates": False},
        batch_size=_LABELLER_NOTES if own_pool.gpus and not whole else None,
        **own_pool.options(),
    )


def score_files(files: "NoteFiles", model: Cascade, actors: int | None) -> Generator[pa.Table]:
    """Stream the scored blocks of files to the driver, in bounded memory."""
    notes = ray.data.read_datasource(files, num_cpus=0.25, override_num_blocks=len(files.groups()))
    quieten(notes)
    notes.context.target_max_block_size = files.block
    notes.context.target_min_block_size = 1
    cores = Capacity.of_cluster().most("CPU")
    options = notes.context.execution_options
    options.resource_limits = options.resource_limits.copy(object_store_memory=int(cores * 16 * BLOCK_CHARACTERS))
    scored = score_blocks(notes, model, files.reading.sentences, actors)
    yield from scored.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)


@dataclass
class NoteFiles(Datasource):
    sources: Sequence[Source]
    reading: Reading
    block: int
    done: Mapping[str, np.ndarray]

    def __post_init__(self) -> None:
        super().__init__()

    def groups(self) -> list[list[Source]]:
        groups: list[list[Source]] = [[]]
        size = 0
        for source in self.sources:
            if size >= _TASK_BYTES or len(groups[-1]) >= _TASK_FILES:
                groups.append([])
                size = 0
            groups[-1].append(source)
            size += source.size
        return groups

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: object, **__: object) -> list[ReadTask]:
        return [
            ReadTask(
                partial(
                    read_notes,
                    group,
                    self.reading,
                    self.block,
                    {s.uri: self.done[s.uri] for s in group if s.uri in self.done},
                ),
                BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None),
            )
            for group in self.groups()
        ]


def _as_notes(batch: pa.Table, reading: Reading) -> pa.Table:
    columns = reading.columns
    batch = batch.rename_columns(list(map(column_key, batch.column_names)))
    reading.check("The dataset", batch.column_names)
    rows = batch.select([name for names in columns.values() for name in names if name in batch.column_names])
    return pa.Table.from_pylist([as_note(fields, columns) for fields in rows.to_pylist()], NOTES)


def _findings(notes: pa.Table) -> pa.Table:
    for note in notes.filter(notes["reason"].is_valid()).select(["note_id", "reason"]).to_pylist():
        raise UserError(
            f"Note {note['note_id']}: {note['reason']}. Filter it out, or use `sdoh score`, which lists such notes."
        )
    return flatten(notes, "findings")
