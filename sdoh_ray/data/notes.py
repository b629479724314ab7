"""Read notes as Arrow tables. A row that is no usable note is kept too, with the reason."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from sdoh_ray.cascade import is_unicode
from sdoh_ray.data.fhir import document_fields
from sdoh_ray.data.files import Record, Source, column_key, missing_column, open_text, read_records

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

    def check(self, where: str, found: Collection[str]) -> None:
        needed = {
            "text": True,
            "note_id": self.id_column or not self.sentences,
            "patient_id": self.patient_column,
            "date": self.date_column,
        }
        for role, names in self.columns.items():
            if needed[role] and not any(name in found for name in names):
                raise missing_column(where, names)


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
        for record in _records(source, reading):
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
    if source.format != "txt":  # JSON Lines has no header, so its first rows stand in for one
        records = list(islice(_records(source, reading), 100))
        if records:
            reading.check(source.uri, {name for record in records for name in record.fields})


def _records(source: Source, reading: Reading) -> Iterator[Record]:
    columns = reading.columns
    if source.format == "txt":
        with open_text(source, reading.encoding) as file:
            text = file.read(MAX_NOTE_CHARACTERS + 1)
        name = source.name.removesuffix(".gz")[: -len(".txt")]
        yield Record(1, {columns["note_id"][0]: name, columns["text"][0]: text})
        return
    wanted = {name for names in columns.values() for name in names}
    for record in read_records(source, columns["text"], wanted, reading.encoding):
        if "resourcetype" in record.fields:
            row, fields, problem = document_fields(record)
            own = {names[0]: fields.get(role) for role, names in columns.items()}
            yield Record(row, own | {_DOCUMENT: fields}, problem)
        else:
            yield record


def as_note(
    fields: dict[str, Any], columns: dict[str, tuple[str, ...]], problem: str | None = None
) -> dict[str, Any]:
    """A row of `NOTES`, but for where it came from."""
    given = {role: next((fields[n] for n in names if n in fields), None) for role, names in columns.items()}
    text = given.pop("text")
    note: dict[str, Any] = {role: _as_written(value) for role, value in given.items()}
    reason = problem or _text_problem(text)
    for role, value in note.items():
        if value and not is_unicode(value):
            note[role], reason = None, reason or f"its {role} does not decode; give the file's --encoding"
    document = fields.get(_DOCUMENT, {})
    return note | {
        "status": _as_written(document.get("status")),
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
    if isinstance(value, float):  # as pandas stores a column of whole numbers with a gap
        return None if value != value else str(value).removesuffix(".0")
    return None if value is None or value == "" else str(value)
