"""Find input files, and read each kind of table as a stream of records."""

import codecs
import glob
import gzip
import io
import json
import logging
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, repeat
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from sdoh_ray.cascade import is_unicode
from sdoh_ray.data.delimited import TITLE_LINES, find_header, is_id, read_rows
from sdoh_ray.errors import UserError, first_line
from sdoh_ray.storage import is_local, locate

Format = Literal["csv", "jsonl", "parquet", "txt"]
FORMATS: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".txt": "txt",
}
# Hidden files, the bookkeeping of Spark and Hadoop, and the papers that come with a data set.
_NOT_DATA = re.compile(
    r"(^|/)(\.|_(temporary|delta_log|spark_metadata)/|_[^/.]*$|(readme|licen[cs]e|sha256sums)(\.txt|\.md)?$)",
    re.IGNORECASE,
)
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class DamagedError(UserError):
    """A file's own bytes are wrong, so reading it again will not help."""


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
        for source in _sources(given):
            if not is_unicode(source.uri):
                raise UserError(f"The file name {source.uri!a} is not valid UTF-8. Rename it.")
            sources.setdefault(source.uri, source)
    return list(sources.values())


def _sources(given: str | UPath) -> list[Source]:
    path = locate(given)
    endings = ", ".join(FORMATS)
    if path.is_file():
        if is_local(path) and _suffix(str(given)) in FORMATS:  # a link's target may have any name
            path = locate(UPath(given).parent) / UPath(given).name
        if _suffix(path.name) not in FORMATS:
            raise UserError(f"Cannot tell the format of {given}. Its name must end in {endings}.")
        return [_source(str(path), path.name, path.stat().st_size)]
    if path.is_dir():
        root, found = path.path, _files_below(path, path.path)
    elif glob.has_magic(path.path):
        root = next(parent.path for parent in path.parents if not glob.has_magic(parent.path))
        found = {}
        for match in path.fs.glob(path.path, detail=True).values():
            is_file = match["type"] == "file"
            found |= {match["name"]: match["size"]} if is_file else _files_below(path, match["name"])
    else:
        raise UserError(f"There is no file or folder {given}. Check the path.")

    names = {file: file.removeprefix(root.rstrip("/")).lstrip("/") for file in sorted(found)}
    names = {file: name for file, name in names.items() if not _NOT_DATA.search(name)}
    others = [name for name in names.values() if _suffix(name) not in FORMATS]
    if len(others) == len(names):
        raise UserError(f"{given} holds no file that ends in {endings}. Check the path.")
    if others:
        logging.getLogger(__name__).warning(
            f"warning: {given} has {len(others):,} files of other formats, such as {others[0]}. They are not read."
        )
    prefix = str(path).removesuffix(path.path)
    return [_source(prefix + file, name, found[file]) for file, name in names.items() if _suffix(name) in FORMATS]


def _files_below(store: UPath, top: str) -> dict[str, int]:
    """The size of each file at or below a path. Links are followed, and a folder is entered once."""
    if not is_local(store):
        found = store.fs.find(top, detail=True)
        return {file: info["size"] for file, info in found.items() if not file.endswith("/")}
    sizes, seen, pending = {}, set(), [Path(top)]
    while pending:
        path = pending.pop()
        if not path.is_dir():
            sizes[str(path)] = path.stat().st_size if _suffix(path.name) in FORMATS else 0
        elif (real := path.resolve()) not in seen:
            seen.add(real)
            inside = [child for child in path.iterdir() if not child.name.startswith((".", "lost+found"))]
            pending += sorted(inside, key=lambda child: (not child.is_symlink(), child.name))  # links last
    return sizes


def _source(uri: str, name: str, size: int) -> Source:
    """A table is known by its real path, so that a link such as `latest.csv` does not count it twice."""
    if "://" not in uri and _suffix(uri) != ".txt":
        real = os.path.realpath(uri)
        if (_suffix(real), _is_gzip(real)) == (_suffix(uri), _is_gzip(uri)):
            uri = real
    return Source(uri, name, size)


def column_key(name: str) -> str:
    """Columns match whatever their case and spacing: "Note ID" is `note_id`."""
    return "_".join(name.lower().split())


def codec_name(encoding: str) -> str:
    try:
        name = codecs.lookup(encoding).name
    except LookupError:
        raise UserError(f"There is no encoding {encoding!r}. Try utf-8, cp1252 or utf-16.") from None
    return "utf-8-sig" if name == "utf-8" else name


@contextmanager
def open_text(source: Source, encoding: str) -> Iterator[IO[str]]:
    """Line ends stay as they are. Bytes that do not decode become surrogates, which `is_unicode` finds."""
    with _opened(source) as file:
        yield io.TextIOWrapper(file, codec_name(encoding), errors="surrogateescape", newline="")


def read_records(
    source: Source, text_columns: Collection[str], columns: Collection[str], encoding: str
) -> Iterator[Record]:
    """A table's rows, keyed by `column_key`. It must have one of `text_columns`; others may be left out."""
    read = {"csv": _csv, "jsonl": _json_lines, "parquet": _parquet}[source.format]
    records = read(source, text_columns, columns, encoding)
    shared = partitions(source, set(columns).difference(text_columns))
    return (r._replace(fields=shared | r.fields) for r in records) if shared else records


def partitions(source: Source, columns: Collection[str]) -> dict[str, str | None]:
    """Those of `columns` that a file has from its folders, such as `note_date=2024-01-05`."""
    folders = (unquote(folder).partition("=") for folder in source.uri.split("/")[:-1] if "=" in folder)
    return {
        column_key(name): None if value == _HIVE_NULL else value
        for name, _, value in folders
        if column_key(name) in columns
    }


def _csv(source: Source, text_columns: Collection[str], columns: Collection[str], encoding: str) -> Iterator[Record]:
    with open_text(source, encoding) as file:
        top = list(islice(file, TITLE_LINES))
        if len(top) < TITLE_LINES and not any(map(str.strip, top)):
            return
        header = find_header(top, "\t,;|" if _suffix(source.uri) == ".tsv" else ",\t;|", column_key, columns)
        names = header.names
        _check_names(source, names, text_columns, columns)
        text = min(names.index(name) for name in text_columns if name in names)
        for row, cells, problem in read_rows(chain(top[header.end :], file), header):
            if len(cells) <= text:
                problem = problem or f"{len(cells)} cells under a header of {len(names)}, and no text"
            if problem:  # its cells may be out of place, and a piece of a note must not pass for an id
                cells = [cell if is_id(cell) else "" for cell in cells[:text]]
            elif len(cells[text]) < 99 and [column_key(cell.lstrip("\ufeff")) for cell in cells] == names:
                continue  # the header again, where files were joined
            yield Record(row, dict(zip(names, chain(cells, repeat("")), strict=False)), problem)


def _json_lines(
    source: Source, text_columns: Collection[str], columns: Collection[str], encoding: str
) -> Iterator[Record]:
    decode = json.JSONDecoder(parse_int=str, parse_float=str, strict=False).decode  # ids stay as written
    with open_text(source, encoding) as file:
        for row, line in enumerate(file, 1):
            if line := line.lstrip("\ufeff").strip():
                try:
                    yield Record(row, {column_key(key): value for key, value in decode(line).items()})
                except (ValueError, AttributeError, RecursionError):
                    yield Record(row, {}, "not a JSON object")


def _parquet(
    source: Source, text_columns: Collection[str], columns: Collection[str], encoding: str
) -> Iterator[Record]:
    with _opened(source) as file:
        parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        names = [name for name in parquet.schema_arrow.names if column_key(name) in columns]
        keys = list(map(column_key, names))
        _check_names(source, keys, text_columns, columns)
        batches = parquet.iter_batches(256, columns=names, use_threads=False)
        rows = chain.from_iterable(zip(*map(_values, batch.columns), strict=True) for batch in batches)
        for row, values in enumerate(rows, 1):
            fields = dict(zip(keys, values, strict=True))
            for name in text_columns:
                if isinstance(fields.get(name), bytes):
                    fields[name] = fields[name].decode(encoding, "surrogateescape")
            yield Record(row, fields)


def _values(column: pa.Array) -> list[Any]:
    try:
        return column.to_pylist()
    except UnicodeDecodeError:  # so that only the rows with bad bytes are rejected
        return column.cast(pa.large_binary()).to_pylist()


def missing_column(where: str, wanted: Collection[str]) -> UserError:
    # It lists no columns: in a file with no header, they would be a note's text.
    return UserError(
        f"{where} has no column named {' or '.join(map(repr, wanted))}. "
        "Rename the column in its header, or check --encoding. "
        "For notes, --text-column, --id-column and the like take other names."
    )


def _check_names(source: Source, names: list[str], text_columns: Collection[str], columns: Collection[str]) -> None:
    if set(text_columns).isdisjoint(names):
        raise missing_column(source.uri, text_columns)
    for name in columns:
        if names.count(name) > 1:
            raise UserError(f"{source.uri} has two columns named {name!r}. Rename one.")


@contextmanager
def _opened(source: Source) -> Iterator[Any]:
    path = UPath(source.uri) if "://" in source.uri else Path(source.uri)
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if _is_gzip(source.uri) else file
    except (gzip.BadGzipFile, EOFError, zlib.error):  # their messages can quote the file
        raise DamagedError(f"Cannot read {source.uri}: it is cut short, or not gzip. Copy it again.") from None
    except UnicodeError:
        raise DamagedError(f"Cannot read {source.uri}: it does not decode. Check --encoding.") from None
    except (OSError, OverflowError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {source.uri} ({first_line(error)}). Check the file.") from None


def _is_gzip(name: str) -> bool:
    return name.lower().endswith(".gz")


def _suffix(name: str) -> str:
    return "".join(name.lower().removesuffix(".gz").rpartition(".")[1:])
