"""Read notes as Arrow tables. A row that is no usable note is kept too, with the reason."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from sdoh_ray.cascade import is_unicode
from sdoh_ray.data.fhir import document_fields
from sdoh_ray.data.files import (
    DamagedError,
    Record,
    Source,
    codec_name,
    column_key,
    missing_column,
    open_text,
    partitions,
    read_records,
)
from sdoh_ray.errors import UserError

MAX_NOTE_CHARACTERS = 1_000_000
BLOCK_CHARACTERS = 1_000_000  # about two seconds of one core's work for `starter`
_DOCUMENT = "FHIR document"  # a field name that no `column_key` can equal

NOTES = pa.schema(
    {
        "source": pa.string(),
        "row": pa.int64(),
        "note_id": pa.string(),
        "patient_id": pa.string(),
        "date": pa.string(),
        "status": pa.string(),
        "converted": pa.bool_(),  # the text is not the file's own, so offsets refer to this version
        "text": pa.large_string(),
        "reason": pa.string(),  # why it cannot be scored
    }
)


@dataclass(frozen=True)
class Reading:
    """How to read the input. A column that is not named is looked for under its usual names."""

    text_column: str | None = None
    id_column: str | None = None
    patient_column: str | None = None
    date_column: str | None = None
    encoding: str = "utf-8"
    sentences: bool = False  # each row is one sentence, and is not split

    @property
    def columns(self) -> dict[str, tuple[str, ...]]:
        def names(given: str | None, *usual: str) -> tuple[str, ...]:
            return (column_key(given),) if given else usual

        return {
            "text": names(self.text_column, "text", "note_text"),
            "note_id": names(self.id_column, "note_id"),
            "patient_id": names(self.patient_column, "patient_id", "person_id"),
            "date": names(self.date_column, "date", "note_date"),
        }

    def missing(self, found: Collection[str]) -> list[tuple[str, ...]]:
        """The names of each needed column that is not among `found`."""
        needed = {
            "text": True,
            "note_id": self.id_column or not self.sentences,
            "patient_id": self.patient_column,
            "date": self.date_column,
        }
        return [names for role, names in self.columns.items() if needed[role] and set(names).isdisjoint(found)]

    def check(self, where: str, found: Collection[str]) -> None:
        if missing := self.missing(found):
            raise missing_column(where, missing[0])


def read_notes(
    sources: Iterable[Source],
    reading: Reading,
    block: int = BLOCK_CHARACTERS,
    done: Mapping[str, np.ndarray] | None = None,
) -> Iterator[pa.Table]:
    """Tables of `NOTES`, each of about `block` characters. `done` has the rows to leave out, by file."""
    columns = reading.columns
    rows, size = [], 0
    for source in sources:
        skip = set(done[source.uri].tolist()) if done and source.uri in done else ()
        for record in _records(source, columns, reading.encoding):
            if record.row not in skip:
                note = as_note(record.fields, columns, record.problem)
                note.update(
                    source=source.uri,
                    row=record.row,
                    note_id=note["note_id"] or f"{source.name}:{record.row}",
                )
                rows.append(note)
                size += len(note["text"]) + 20
            if size >= block:
                yield pa.Table.from_pylist(rows, NOTES)
                rows, size = [], 0
    if rows:
        yield pa.Table.from_pylist(rows, NOTES)


def check_columns(source: Source, reading: Reading) -> None:
    """Fail now, and not in the middle of a run, if a file lacks a column that it must have."""
    codec_name(reading.encoding)
    if source.format == "txt":
        return
    if not source.size:
        logging.getLogger(__name__).warning(f"warning: {source.uri} is empty.")
    found: set[str] = set()
    # JSON Lines has no header, so its first rows stand in for one. Any row of a table has every column.
    rows = 1000 if source.format == "jsonl" else 1
    problem = None
    for record in islice(_records(source, reading.columns, reading.encoding), rows):
        found.update(record.fields)
        problem = record.problem
        if not reading.missing(found):
            return
    if found:
        reading.check(source.uri, found)
    elif problem:
        raise UserError(f"{source.uri} is not JSON Lines. Put one JSON object on each line, or check --encoding.")


def _records(source: Source, columns: dict[str, tuple[str, ...]], encoding: str) -> Iterator[Record]:
    if source.format == "txt":
        text, problem = None, None
        try:
            with open_text(source, encoding) as file:
                text = file.read(MAX_NOTE_CHARACTERS + 1)
        except DamagedError:
            problem = "the file is damaged or does not decode; check it and --encoding"
        if text and _is_header(text[:2000].splitlines()[0], columns):
            problem = "it is a table, not a note; make its name end in .csv or .tsv"
        name = re.sub(r"(?i)\.txt(\.gz)?$", "", source.name)
        shared = partitions(source, columns["patient_id"] + columns["date"])
        yield Record(1, shared | {columns["note_id"][0]: name, columns["text"][0]: text}, problem)
        return
    wanted = {name for names in columns.values() for name in names}
    for record in read_records(source, columns["text"], wanted, encoding):
        if "resourcetype" in record.fields and source.format == "jsonl":
            row, fields, problem = document_fields(record)
            own = {names[0]: fields.get(role) for role, names in columns.items()}
            yield Record(row, own | {_DOCUMENT: fields}, problem)
        else:
            yield record


def _is_header(line: str, columns: dict[str, tuple[str, ...]]) -> bool:
    names = {column_key(cell.strip(' "')) for cell in re.split(r"[,\t;|]", line)}
    return not (names.isdisjoint(columns["text"]) or names.isdisjoint(columns["note_id"]))


def as_note(fields: dict[str, Any], columns: dict[str, tuple[str, ...]], problem: str | None = None) -> dict[str, Any]:
    """A row of `NOTES`, but for where it came from."""
    given = {role: next((fields[n] for n in names if n in fields), None) for role, names in columns.items()}
    text = given.pop("text")
    document = fields.get(_DOCUMENT, {})
    given["status"] = document.get("status")
    note: dict[str, Any] = {role: _as_written(value) for role, value in given.items()}
    reason = problem or _text_problem(text)
    for role, value in note.items():
        if value and not is_unicode(value):
            note[role], reason = None, reason or f"its {role} does not decode; give the file's --encoding"
    return note | {
        "converted": document.get("converted", False),
        "text": "" if reason else text,
        "reason": reason,
    }


def _text_problem(text: Any) -> str | None:
    if text is None:
        return "no text"
    if not isinstance(text, str):
        return "its text is not a string"
    if len(text) > MAX_NOTE_CHARACTERS:
        return f"longer than the limit of {MAX_NOTE_CHARACTERS:,} characters"
    if not is_unicode(text) or text.count("\0") > len(text) / 4:  # UTF-16, read as UTF-8, is half NULs
        return "its text does not decode; give the file's --encoding"
    return None


def _as_written(value: Any) -> str | None:
    if isinstance(value, float | Decimal):  # as pandas stores whole numbers with a gap, and Oracle any
        return None if value != value else re.sub(r"\.0*$", "", format(Decimal(str(value)), "f"))
    if isinstance(value, bytes):
        text = value.decode(errors="surrogateescape")
        value = text if text.isprintable() else value.hex()
    return None if value is None or value == "" else str(value)
