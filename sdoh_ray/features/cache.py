"""An extractor's results in Parquet files, found by the hash of each text. The text itself is not kept."""

import hashlib
import uuid
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from upath import UPath

from sdoh_ray.errors import UserError
from sdoh_ray.storage import write_whole

KEY = "text_sha256"


def hashes(texts: Sequence[str]) -> pa.Array:
    return pa.array([hashlib.sha256(text.encode()).hexdigest() for text in texts], pa.string())


class Cache:
    """Files are only ever added, each whole, so runs can share a folder and resume after a kill."""

    def __init__(self, folder: UPath, texts: Sequence[str]) -> None:
        self.folder = folder
        self.texts = texts
        self.keys = hashes(texts)
        wanted = set(self.keys.to_pylist())  # Arrow's `is_in` would hash them all again for every file
        self.parts = [self._read(path, wanted) for path in sorted(folder.glob("*.parquet"))]

    def _read(self, path: UPath, wanted: set[str]) -> pa.Table:
        try:
            part = pq.read_table(pa.BufferReader(path.read_bytes()))
            return part.filter(pa.array([key in wanted for key in part[KEY].to_pylist()], pa.bool_()))
        except (pa.ArrowException, KeyError):
            raise UserError(f"The cache file {path} is damaged. Delete it and run again.") from None

    def missing(self) -> list[str]:
        known = {key for part in self.parts for key in part[KEY].to_pylist()}
        return [text for text, key in zip(self.texts, self.keys.to_pylist(), strict=True) if key not in known]

    def add(self, part: pa.Table) -> None:
        content = pa.BufferOutputStream()
        pq.write_table(part, content, compression="zstd")
        write_whole(self.folder / f"{uuid.uuid4().hex}.parquet", content.getvalue().to_pybytes())
        self.parts.append(part)

    def table(self) -> pa.Table:
        """A row per text, in their order."""
        rows = pa.concat_tables(self.parts)
        return rows.take(pc.index_in(self.keys, rows[KEY]))
