"""Write an export whole or not at all, and never over another file."""

import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from upath import UPath

from sdoh_ray.batch.exports.scored import Row
from sdoh_ray.data.labelled import guarded
from sdoh_ray.errors import UserError
from sdoh_ray.storage import is_local


@contextmanager
def new_file(target: UPath) -> Iterator[Path]:
    """A local draft, with the same ending, that becomes `target` only if the block finishes."""
    _check_free(target)
    parent = Path(target.parent.path if is_local(target) else tempfile.gettempdir())
    parent.mkdir(parents=True, exist_ok=True)
    draft = parent / f".{uuid.uuid4().hex[:8]}{target.suffix.lower()}"
    draft.touch(0o666 if is_local(target) else 0o600)
    try:
        yield draft
        _check_free(target)
        if is_local(target):
            draft.replace(target.path)
        else:
            target.fs.put_file(str(draft), target.path)
    finally:
        draft.unlink(missing_ok=True)


def write_rows(path: Path, schema: pa.Schema, rows: Iterable[Row], for_spreadsheets: bool) -> int:
    """Write Parquet or CSV, as the name ends, and return the number of rows."""
    rows, count, is_csv = iter(rows), 0, path.suffix != ".parquet"
    if is_csv and for_spreadsheets:
        rows = ({name: guarded(v) if isinstance(v, str) else v for name, v in row.items()} for row in rows)
    with (pyarrow.csv.CSVWriter if is_csv else pq.ParquetWriter)(str(path), schema) as writer:
        while batch := list(islice(rows, 20_000)):
            writer.write_table(pa.Table.from_pylist(batch, schema))
            count += len(batch)
    return count


def _check_free(target: UPath) -> None:
    target.fs.invalidate_cache()
    if target.exists():
        raise UserError(f"{target} already exists. Give -o the name of a new file.")
