"""Find input files, and read each kind of table as a stream of records."""

import csv
import glob
import json
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import PurePosixPath
from typing import IO, Any, Literal, NamedTuple

import pyarrow.parquet as pq
from upath import UPath

from sdoh_ray.errors import UserError, first_line
from sdoh_ray.storage import locate

Format = Literal["csv", "jsonl", "parquet", "txt"]
FORMATS: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".txt": "txt",
}
_SEPARATORS = ",\t;|"
_TITLE_LINES = 30  # how far down a header is looked for

csv.field_size_limit(2**31 - 1)


class Source(NamedTuple):
    """An input file. `name` is its path below the folder or pattern that it was found by."""

    uri: str
    name: str
    size: int

    @property
    def format(self) -> Format:
        return FORMATS[_suffix(self.uri)]


class Record(NamedTuple):
    """A file's row. `row` is its line in a text file and its number in Parquet, from 1."""

    row: int
    fields: dict[str, Any]
    problem: str | None = None


def find_sources(inputs: Iterable[str | UPath]) -> list[Source]:
    """The files that paths, folders, patterns and URLs name, each once."""
    sources: dict[str, Source] = {}
    for given in inputs:
        path = locate(given)
        if path.is_file():
            if _suffix(path.name) not in FORMATS:
                raise UserError(
                    f"Cannot tell the format of {given}. Its name must end in {', '.join(FORMATS)}."
                )
            root, found = path.parent.path, {path.path: path.fs.info(path.path)}
        elif glob.has_magic(path.path) and not path.is_dir():
            root = next(parent.path for parent in path.parents if not glob.has_magic(parent.path))
            found = path.fs.glob(path.path, detail=True)
        elif path.is_dir():
            root, found = path.path, path.fs.find(path.path, detail=True)
        else:
            raise UserError(f"There is no file or folder {given}. Check the path.")
        prefix = str(path).removesuffix(path.path)
        usable = {
            prefix + file: Source(prefix + file, name, info["size"])
            for file, info in sorted(found.items())
            if info["type"] != "directory"
            and _suffix(file) in FORMATS
            and "/." not in "/" + (name := file.removeprefix(root).lstrip("/"))
        }
        if not usable:
            raise UserError(f"{given} holds no file that ends in {', '.join(FORMATS)}. Check the path.")
        sources |= usable
    return list(sources.values())


def column_key(name: str) -> str:
    """Columns match whatever their case and spacing: "Note ID" is `note_id`."""
    return "_".join(name.lower().split())


@contextmanager
def open_text(source: Source, encoding: str) -> Iterator[IO[str]]:
    """Line ends stay as they are. Bytes that do not decode become surrogates, which `is_unicode` finds."""
    path = UPath(source.uri)
    codec = "utf-8-sig" if encoding.lower().replace("-", "") == "utf8" else encoding
    with (
        _reading(source),
        path.fs.open(
            path.path, "rt", compression=_gzip(source), encoding=codec, errors="surrogateescape", newline=""
        ) as file,
    ):
        yield file


def read_records(
    source: Source, text_columns: Collection[str], columns: Collection[str], encoding: str
) -> Iterator[Record]:
    """A table's rows, keyed by `column_key`. It must have one of `text_columns`; others may be left out."""
    if source.format == "parquet":
        yield from _parquet(source, text_columns, columns)
        return
    with open_text(source, encoding) as file:
        yield from (
            _json_lines(file) if source.format == "jsonl" else _csv(file, source, text_columns, columns)
        )


def _csv(
    file: IO[str], source: Source, text_columns: Collection[str], columns: Collection[str]
) -> Iterator[Record]:
    top = list(islice(file, _TITLE_LINES))
    headers = [
        (skip, separator, names)
        for skip, line in enumerate(top)
        for separator in _SEPARATORS
        if not set(text_columns).isdisjoint(
            names := [
                column_key(cell)
                for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            ]
        )
    ]
    if not headers:
        raise missing_column(source.uri, text_columns)
    skip, separator, names = headers[0]
    _check_distinct(source, names, columns)

    reader = csv.reader(chain(top[skip + 1 :], file), delimiter=separator, strict=True)
    while True:
        row = skip + reader.line_num + 2
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            yield Record(row, {}, f"broken quoting, up to line {skip + reader.line_num + 1}")
            continue
        if not any(cell.strip() for cell in cells):
            continue
        fields = dict(zip(names, cells, strict=False))
        if any(cell.strip() for cell in cells[len(names) :]):
            yield Record(row, fields, f"{len(cells)} cells under a header of {len(names)}; quote the text")
        else:
            yield Record(row, fields)


def _json_lines(file: IO[str]) -> Iterator[Record]:
    decode = json.JSONDecoder(parse_int=str, parse_float=str).decode  # ids stay as written
    for row, line in enumerate(file, 1):
        if line.strip():
            try:
                yield Record(row, {column_key(key): value for key, value in decode(line).items()})
            except (ValueError, AttributeError, RecursionError):
                yield Record(row, {}, "not a JSON object")


def _parquet(source: Source, text_columns: Collection[str], columns: Collection[str]) -> Iterator[Record]:
    with _reading(source), UPath(source.uri).open("rb") as file:
        parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        names = [name for name in parquet.schema_arrow.names if column_key(name) in columns]
        keys = list(map(column_key, names))
        if set(text_columns).isdisjoint(keys):
            raise missing_column(source.uri, text_columns)
        _check_distinct(source, keys, columns)
        batches = parquet.iter_batches(256, columns=names, use_threads=False)
        rows = chain.from_iterable(batch.rename_columns(keys).to_pylist() for batch in batches)
        yield from (Record(row, fields) for row, fields in enumerate(rows, 1))


def missing_column(where: str, wanted: Collection[str]) -> UserError:
    # It lists no columns: in a file with no header, they would be a note's text.
    return UserError(
        f"{where} has no column named {' or '.join(map(repr, wanted))}. "
        "Add or rename the column in its header, or check the column options and --encoding."
    )


def _check_distinct(source: Source, names: list[str], columns: Collection[str]) -> None:
    for name in columns:
        if names.count(name) > 1:
            raise UserError(f"{source.uri} has two columns named {name!r}. Rename one.")


@contextmanager
def _reading(source: Source) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, LookupError, zlib.error) as error:
        cause = "bad bytes for its encoding" if isinstance(error, UnicodeError) else first_line(error)
        raise UserError(f"Cannot read {source.uri} ({cause}). Check the file and --encoding.") from None


def _gzip(source: Source) -> str | None:
    return "gzip" if source.uri.lower().endswith(".gz") else None


def _suffix(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix
