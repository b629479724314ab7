"""The gate and labeller deployments. Each joins the calls that are waiting into one batch."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from traceback import format_tb
from typing import Any

import numpy as np
import pyarrow as pa
from ray import serve

from sdoh_ray.cascade import Cascade, Tally, split_notes
from sdoh_ray.errors import UserError
from sdoh_ray.isolation import isolated
from sdoh_ray.ray_cluster import keep_to_own_gpus
from sdoh_ray.serving.access import confine_replica_port

GATE_BATCH = 8192  # sentences
LABELLER_BATCH = 1024


@dataclass(frozen=True)
class Parcel:
    """A table between deployments. Ray's own way to send a table costs more than a small request's work."""

    content: bytes = field(repr=False)
    rows: int

    @classmethod
    def of(cls, table: pa.Table) -> "Parcel":
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return cls(sink.getvalue().to_pybytes(), len(table))

    def open(self) -> pa.Table:
        return pa.ipc.open_stream(self.content).read_all()


@dataclass
class Reply:
    """No parcel means that this call's text broke the stage. A batch's tally rides on its first reply."""

    fingerprint: str
    parcel: Parcel | None = None
    tally: Tally = field(default_factory=Tally)
    broken: bool = False  # the stage fails on any text


def log_failure(error: BaseException) -> None:
    """Its type and where it arose. Its message may quote a note."""
    logging.getLogger("ray.serve").error(
        "%s, with its message withheld, at:\n%s", type(error).__name__, "".join(format_tb(error.__traceback__))
    )


class Worker:
    """One step of the cascade, on a thread of its own so that calls gather while a batch runs."""

    def __init__(self, open_model: Callable[[], Cascade], fingerprint: str, threads: int = 1) -> None:
        confine_replica_port()
        keep_to_own_gpus()
        pa.set_cpu_count(threads)
        self.model = open_model()
        if self.model.fingerprint != fingerprint:
            raise UserError(
                f"The model in {self.model.folder} is not the one that was deployed. "
                "Put a new model in a new folder, and deploy again."
            )
        self.thread = ThreadPoolExecutor(1)
        self.thread.submit(self.warm_up).result()
        self.broken = False

    def warm_up(self) -> None:
        raise NotImplementedError

    def step(self, sentences: pa.Table, tally: Tally) -> pa.Table:
        raise NotImplementedError

    async def check_health(self) -> None:
        if self.broken:
            raise RuntimeError("The model no longer answers.")  # and Serve replaces the replica

    async def on_thread(self, work: Callable[..., Any], *arguments: object) -> Any:
        return await asyncio.wrap_future(self.thread.submit(work, *arguments))

    def answer(self, parcels: list[Parcel]) -> list[Reply]:
        """A call that breaks the batch fails alone."""

        def check(error: Exception) -> None:
            log_failure(error)
            self.warm_up()

        try:
            parts = isolated(self._together, parcels, check, lambda *_: [Reply(self.model.fingerprint)])
            return [reply for part in parts for reply in part]
        except Exception:
            self.broken = True
            return [Reply(self.model.fingerprint, broken=True) for _ in parcels]

    def _together(self, parcels: list[Parcel]) -> list[Reply]:
        tally = Tally({f"{type(self).__name__.lower()}.batches": 1})
        calls = np.repeat(np.arange(len(parcels)), [parcel.rows for parcel in parcels])
        joined = pa.concat_tables(parcel.open() for parcel in parcels).combine_chunks()
        rows = self.step(joined.append_column("call", pa.array(calls)), tally)
        edges = np.searchsorted(rows["call"], np.arange(len(parcels) + 1))
        rows = rows.drop_columns("call")
        replies = [Reply(self.model.fingerprint, Parcel.of(rows[edges[i] : edges[i + 1]])) for i in range(len(parcels))]
        replies[0].tally = tally
        return replies


def _sentences(parcels: list[Parcel]) -> int:
    return sum(parcel.rows for parcel in parcels)


class Gate(Worker):
    """Sentences in, those that may have a finding out."""

    def warm_up(self) -> None:
        self.model.warm_up(labeller=False)

    def step(self, sentences: pa.Table, tally: Tally) -> pa.Table:
        return sentences.filter(self.model.margins(sentences["sentence"], tally) >= 0)

    @serve.batch(max_batch_size=GATE_BATCH, batch_wait_timeout_s=0, batch_size_fn=_sentences)
    async def __call__(self, parcels: list[Parcel]) -> list[Reply]:
        return await self.on_thread(self.answer, parcels)

    async def split(self, texts: list[str], whole: bool) -> Reply:
        """For a large request, which one ingress would split on one core."""
        tally = Tally()
        try:
            return Reply(
                self.model.fingerprint, Parcel.of(await self.on_thread(split_notes, texts, whole, tally)), tally
            )
        except Exception as error:
            log_failure(error)
            return Reply(self.model.fingerprint)


class Labeller(Worker):
    """Sentences in, findings out."""

    def warm_up(self) -> None:
        self.model.warm_up(gates=False)

    def step(self, sentences: pa.Table, tally: Tally) -> pa.Table:
        return self.model.label(sentences, tally)[0]

    @serve.batch(max_batch_size=LABELLER_BATCH, batch_wait_timeout_s=0, batch_size_fn=_sentences)
    async def __call__(self, parcels: list[Parcel]) -> list[Reply]:
        return await self.on_thread(self.answer, parcels)
