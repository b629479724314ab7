"""A run's output folder, written so that a kill at any moment loses only the work since the last commit.

A commit writes a Parquet part into each table's folder, then a numbered record that names the parts.
Parts that no record names are unfinished, and the next run removes them.
"""

import json
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from filelock import FileLock, Timeout
from upath import UPath

from sdoh_ray.batch import steps
from sdoh_ray.cascade import Tally
from sdoh_ray.errors import UserError
from sdoh_ray.storage import check_lasting, files_below, is_local, write_whole

FORMAT_VERSION = 1
TABLES = ("findings", "notes", "rejected", "negatives")
SUMMARY = "run.json"
_STATE = "state"


class Output:
    def __init__(self, folder: UPath) -> None:
        self.folder = folder
        self.writer = uuid.uuid4().hex[:8]
        self.records: list[dict[str, Any]] = []

    @classmethod
    @contextmanager
    def open(cls, folder: UPath) -> Iterator["Output"]:
        """Take a new folder, or one that holds an earlier run."""
        check_lasting(folder)
        state = folder / _STATE
        if not _is_ours(folder):
            raise UserError(f"{folder} holds something other than a scoring run. Give -o a new or empty folder.")
        with ExitStack() as stack:
            if is_local(folder):
                state.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock((state / ".lock").path, timeout=0))
                except Timeout:
                    raise _taken(folder) from None
            output = cls(folder)
            stored = sorted(name for name in state.fs.find(state.path) if name.endswith(".json"))
            output.records = [json.loads(state.fs.cat_file(name)) for name in stored]
            yield output

    @property
    def plan(self) -> dict[str, Any] | None:
        """What the latest run into this folder set out to do."""
        return next((record["plan"] for record in reversed(self.records) if "plan" in record), None)

    @property
    def tally(self) -> Tally:
        tally = Tally()
        for record in self.records:
            tally.add(record.get("tally", {}))
        return tally

    @property
    def is_finished(self) -> bool:
        return bool(self.records) and "finished" in self.records[-1] and (self.folder / SUMMARY).exists()

    def begin(self, plan: dict[str, Any]) -> None:
        self._record({"plan": plan})  # which also stops any other writer, at its next commit
        (self.folder / SUMMARY).unlink(missing_ok=True)
        self._remove_unfinished()

    def progress(self) -> tuple[set[str], dict[str, np.ndarray]]:
        """The files that are wholly done, and the rows done of the others."""
        last = max((i for i, record in enumerate(self.records) if "finished" in record), default=-1)
        plans = [record["plan"] for record in self.records[: last + 1] if "plan" in record]
        rows = defaultdict(list)
        for part in (part for record in self.records[last + 1 :] for part in record.get("parts", ())):
            if part.startswith(("notes/", "rejected/")):
                done = pq.read_table(pa.BufferReader((self.folder / part).read_bytes()), columns=["source", "row"])
                grouped = done.group_by("source").aggregate([("row", "list")])
                for source, numbers in zip(grouped["source"].to_pylist(), grouped["row_list"], strict=True):
                    rows[source].append(numbers.values.to_numpy())
        return set(plans[-1]["sources"] if plans else ()), {uri: np.sort(np.concatenate(r)) for uri, r in rows.items()}

    def commit(self, notes: pa.Table, keep_text: bool) -> None:
        tables = _as_tables(notes, keep_text)
        tally = steps.total(notes)
        tally.add({name: len(tables[name]) for name in TABLES})
        tally["sentences"] = pc.sum(tables["notes"]["sentences"], min_count=0).as_py()
        tally.add(
            {f"category.{c['values']}": c["counts"] for c in tables["findings"]["category"].value_counts().to_pylist()}
        )
        is_first = not any("parts" in record for record in self.records)  # so that every table has its columns
        parts = {
            f"{name}/part-{len(self.records):06}-{self.writer}.parquet": table
            for name, table in tables.items()
            if len(table) or is_first
        }
        try:
            for part, table in parts.items():
                buffer = pa.BufferOutputStream()
                pq.write_table(table, buffer, compression="zstd")
                write_whole(self.folder / part, buffer.getvalue().to_pybytes())
            self._record({"parts": list(parts), "tally": tally})
        except UserError:
            for part in parts:
                (self.folder / part).unlink(missing_ok=True)
            raise

    def finish(self, summary: dict[str, Any]) -> None:
        self._record({"finished": True})
        self._remove_unfinished()
        write_whole(self.folder / SUMMARY, json.dumps(summary, indent=2).encode() + b"\n")

    def _record(self, record: dict[str, Any]) -> None:
        # Object stores have no locks. There, two writers race for the next number, and the loser stops.
        path = self.folder / _STATE / f"{len(self.records):08}.json"
        try:
            write_whole(path, json.dumps(record).encode(), exclusive=True)
        except FileExistsError:
            raise _taken(self.folder) from None
        self.records.append(record)

    def _remove_unfinished(self) -> None:
        named = {part for record in self.records for part in record.get("parts", ())}
        self.folder.fs.invalidate_cache()
        for name in TABLES:
            for path in self.folder.fs.find((self.folder / name).path):
                file = path.rpartition("/")[2]
                number = file.lstrip(".").removeprefix("part-")[:6]
                if number.isdigit() and int(number) < len(self.records) and f"{name}/{file}" not in named:
                    self.folder.fs.rm_file(path)


def read_summary(folder: UPath) -> dict[str, Any]:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        raise UserError(f"{folder} holds no finished run. Run `sdoh score` into it first.") from None
    check_version(summary, folder)
    return summary


def check_version(stored: dict[str, Any], folder: UPath) -> None:
    if stored["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} has output format {stored['format_version']}. Upgrade sdoh-ray to open it.")


def _as_tables(notes: pa.Table, keep_text: bool) -> dict[str, pa.Table]:
    scored = notes.filter(notes["reason"].is_null())
    counts = pc.list_value_length(scored["findings"]).cast(pa.int64())
    tables = {
        "findings": steps.flatten(scored, "findings"),
        "negatives": steps.flatten(scored, "negatives"),
        "notes": scored.select([*steps.IDS, "sentences", "status", "source", "row", "text"]).add_column(
            4, "findings", counts
        ),
        "rejected": notes.filter(notes["reason"].is_valid()).select(["note_id", "source", "row", "reason"]),
    }
    return tables if keep_text else {name: without_text(table) for name, table in tables.items()}


def without_text(table: pa.Table) -> pa.Table:
    for index, field in enumerate(table.schema):
        if field.name in ("sentence", "text"):
            table = table.set_column(index, field, pa.nulls(len(table), field.type))
    return table


def _is_ours(folder: UPath) -> bool:
    """New, empty, or begun by a run."""
    if not is_local(folder):
        return (folder / _STATE / f"{0:08}.json").exists() or not files_below(folder)
    if not folder.is_dir():
        return not folder.exists()
    names = {path.name for path in folder.iterdir()} - {".DS_Store", "lost+found"}
    if names == {_STATE} and (folder / _STATE).is_dir():
        return all(path.name.startswith((".lock", ".0", "00000")) for path in (folder / _STATE).iterdir())
    return not names or (folder / _STATE / f"{0:08}.json").exists()


def _taken(folder: UPath) -> UserError:
    return UserError(f"Another run is writing to {folder}. Wait for it, or give -o another folder.")
