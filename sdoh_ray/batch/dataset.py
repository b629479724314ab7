"""Scoring on Ray Data.

A row of these Datasets is a whole block of notes. Ray may cut between rows, and a block must stay in one
piece so that its counts are committed with its notes.
"""

import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray
from ray.data import Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata

from sdoh_ray.batch.placement import SLIVER, Pool, ShippedModel
from sdoh_ray.batch.stall import watched
from sdoh_ray.batch.steps import Scorer, flatten
from sdoh_ray.cascade import Cascade
from sdoh_ray.data.files import Source, column_key
from sdoh_ray.data.notes import BLOCK_CHARACTERS, NOTES, Reading, as_note, read_notes
from sdoh_ray.errors import UserError
from sdoh_ray.loading import load
from sdoh_ray.ray_cluster import Capacity, is_private, quieten

_TASK_BYTES = 16 * 2**20  # small files share a read task, up to this much
_TASK_FILES = 2000
_DATASET_NOTES = 4096  # of a user's Dataset are cut into blocks at a time
_GPU_BLOCKS = 4  # hold enough passed sentences to fill a GPU


def score_dataset(notes: Dataset, model: str | os.PathLike | Cascade = "starter", **columns: Any) -> Dataset:
    """A Dataset of notes to one of findings. `columns` may name `text_column`, `id_column` and so on.

    A note that cannot be scored stops the run, since a Dataset of findings has no place to list it.
    """
    model = model if isinstance(model, Cascade) else load(model)
    model.prepare()
    light = {"batch_format": "pyarrow", "num_cpus": 0.1}
    reading = Reading(**columns)
    blocks = notes.map_batches(_as_blocks, fn_args=[reading], batch_size=_DATASET_NOTES, **light)
    blocks.context.raise_original_map_exception = True  # so that a UserError arrives as one
    blocks = blocks.repartition(target_num_rows_per_block=1)
    return score_blocks(blocks, model, reading.sentences).map_batches(_findings, **light)


def score_files(files: "NoteFiles", model: Cascade, actors: int | None) -> Generator[pa.Table]:
    """Stream the scored blocks of files to the driver, in bounded memory."""
    cores, tasks = int(Capacity.of_cluster().most("CPU")), len(files.groups())
    # Readers book next to nothing, so that they still fit when a lost node's actors have moved in.
    readers = ray.data.TaskPoolStrategy(size=min(tasks, max(4, cores // 8)))
    blocks = quieten(ray.data.read_datasource(files, num_cpus=SLIVER, compute=readers, override_num_blocks=tasks))
    blocks.context.target_max_block_size = blocks.context.target_min_block_size = 1  # pass each row on at once
    blocks.context.execution_no_progress_timeout_s = 4 * 3600  # a new GPU node may take long to fetch a 70B model
    options = blocks.context.execution_options
    options.resource_limits = options.resource_limits.copy(object_store_memory=cores * 16 * BLOCK_CHARACTERS)
    scored = score_blocks(blocks, model, files.reading.sentences, actors)
    tables = (
        _unpack(rows) for rows in scored.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
    )
    return tables if is_private() else watched(scored, tables)


def score_blocks(blocks: Dataset, model: Cascade, whole: bool = False, actors: int | None = None) -> Dataset:
    capacity = Capacity.of_cluster()
    shipped = ShippedModel(model)
    own_pool = Pool.for_labeller(model, capacity)
    blocks = blocks.map_batches(
        BlockScorer,
        fn_constructor_kwargs={"open_model": shipped, "whole": whole, "labeller": own_pool is None},
        **Pool.on_cpus(capacity, actors).options(),
    )
    if own_pool is None:
        return blocks
    return blocks.map_batches(
        BlockScorer,
        fn_constructor_kwargs={"open_model": shipped, "gates": False},
        batch_size=_GPU_BLOCKS if own_pool.gpus else None,
        **own_pool.options(),
    )


class BlockScorer(Scorer):
    def __call__(self, blocks: pa.Table) -> pa.Table:
        notes = super().__call__(_unpack(blocks))
        # Text that was set to null is still in the column's buffer, and would travel on with it.
        text = pa.array(notes["text"].to_pylist(), notes["text"].type)
        return _pack(notes.set_column(notes.column_names.index("text"), "text", text))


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
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        tasks = []
        for group in self.groups():
            done = {source.uri: self.done[source.uri] for source in group if source.uri in self.done}
            tasks.append(ReadTask(partial(_read, group, self.reading, self.block, done), unknown))
        return tasks


def _read(sources: list[Source], reading: Reading, block: int, done: Mapping[str, np.ndarray]) -> Iterator[pa.Table]:
    return map(_pack, read_notes(sources, reading, block, done))


def _pack(notes: pa.Table, starts: Sequence[int] = (0,)) -> pa.Table:
    rows = notes.to_struct_array().combine_chunks()
    return pa.table({"notes": pa.ListArray.from_arrays([*starts, len(notes)], rows)})


def _unpack(blocks: pa.Table) -> pa.Table:
    return pa.Table.from_struct_array(blocks["notes"].combine_chunks().flatten())


def _as_blocks(batch: pa.Table, reading: Reading) -> pa.Table:
    columns = reading.columns
    batch = batch.rename_columns(list(map(column_key, batch.column_names)))
    reading.check("The dataset", batch.column_names)
    rows = batch.select([name for names in columns.values() for name in names if name in batch.column_names])
    notes = pa.Table.from_pylist([as_note(fields, columns) for fields in rows.to_pylist()], NOTES)
    blocks = np.cumsum(pc.binary_length(notes["text"])) // (BLOCK_CHARACTERS // 2)
    return _pack(notes, np.unique(blocks, return_index=True)[1].tolist())


def _findings(blocks: pa.Table) -> pa.Table:
    notes = _unpack(blocks)
    for note in notes.filter(notes["reason"].is_valid()).select(["note_id", "reason"]).to_pylist():
        raise UserError(
            f"Note {note['note_id']}: {note['reason']}. Filter it out, or use `sdoh score`, which lists such notes."
        )
    return flatten(notes, "findings")
