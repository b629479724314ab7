"""A finished run's tables, read a part at a time."""

import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sdoh_ray.batch.output import read_summary, without_text
from sdoh_ray.errors import UserError
from sdoh_ray.labels import Tag
from sdoh_ray.storage import locate

Row = dict[str, Any]


class ScoredRun:
    def __init__(self, folder: str, keep_text: bool = True) -> None:
        self.folder = locate(folder)
        self.summary = read_summary(self.folder)
        self.has_text: bool = keep_text and self.summary["has_text"]

    def parts(self, table: str, columns: Sequence[str] | None = None) -> Iterator[list[Row]]:
        """Each part holds a few seconds of scoring, and all the rows of its notes."""
        count = 0
        for path in sorted((self.folder / table).glob("part-*.parquet")):
            try:
                part = pq.ParquetFile(pa.BufferReader(path.read_bytes())).read(columns)
            except pa.ArrowException:
                raise UserError(f"{path} is damaged. Copy the run's folder again.") from None
            count += len(part)
            yield (part if self.has_text else without_text(part)).to_pylist()
        expected = {"findings": self.summary["findings"], "notes": self.summary["notes_scored"]}.get(table, count)
        if count != expected:
            raise UserError(
                f"{self.folder / table} has {count:,} rows, but run.json counts {expected:,}. "
                "Copy the whole folder, or wait for the run that is adding to it."
            )

    def rows(self, table: str, columns: Sequence[str] | None = None) -> Iterator[Row]:
        for part in self.parts(table, columns):
            yield from part

    @contextmanager
    def database(self, **tables: Sequence[str]) -> Iterator[sqlite3.Connection]:
        """These columns of these tables in a temporary database, which sorts and groups them on disk."""
        try:
            with closing(sqlite3.connect("")) as database:
                database.row_factory = sqlite3.Row
                for table, columns in tables.items():
                    database.execute(f"CREATE TABLE {table} ({', '.join(f'[{name}]' for name in columns)})")
                    values = ", ".join(f":{name}" for name in columns)
                    database.executemany(f"INSERT INTO {table} VALUES ({values})", self.rows(table, columns))
                yield database
        except sqlite3.OperationalError as error:
            raise UserError(f"Cannot sort the findings ({error}). Set TMPDIR to a folder with room.") from None


def tag_name(finding: Row | sqlite3.Row) -> str:
    return Tag(finding["category"], finding["attribute"], None).name


def lot(text: str) -> bytes:
    """A random draw that is the same in every run. The lowest lots are a fair sample."""
    return hashlib.blake2b(text.encode(), digest_size=8).digest()
