"""A row per patient and category."""

import sqlite3
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import pyarrow as pa

from sdoh_ray.batch.exports.dates import first_and_last, is_day_first
from sdoh_ray.batch.exports.scored import Row, ScoredRun, tag_name
from sdoh_ray.batch.exports.writing import write_rows
from sdoh_ray.cascade import FINDING
from sdoh_ray.errors import UserError

_EVIDENCE = ("score", "note_id", "start", "end", "sentence")
PATIENTS = pa.schema(
    {
        "patient_id": pa.string(),
        "category": pa.string(),
        "findings": pa.int64(),
        "adverse_findings": pa.int64(),
        "notes": pa.int64(),
        "any_adverse": pa.bool_(),
        "tags": pa.string(),
        "first_date": pa.string(),
        "last_date": pa.string(),
        "score": pa.float64(),
        "note_id": pa.string(),
        "start": pa.int64(),
        "end": pa.int64(),
        "sentence": pa.string(),
    }
)


def write_patients(run: ScoredRun, path: Path) -> list[str]:
    if run.summary["notes_scored"] and not any(note["patient_id"] for note in run.rows("notes", ["patient_id"])):
        raise UserError(f"The notes in {run.folder} have no patient ids. Score them again with --patient-column.")
    day_first = is_day_first(note["date"] for note in run.rows("notes", ["date"]) if note["date"])
    unordered = 0

    def rows(database: sqlite3.Connection) -> Iterator[Row]:
        nonlocal unordered
        best_first = database.execute(
            "SELECT * FROM findings WHERE patient_id IS NOT NULL "
            "ORDER BY patient_id, category, score DESC, adverse DESC, note_id, start"
        )
        for _, findings in groupby(best_first, lambda finding: (finding["patient_id"], finding["category"])):
            row, dates = _summarise(findings)
            if span := first_and_last(dates, day_first):
                row["first_date"], row["last_date"] = span
            unordered += bool(dates) and not span
            yield row

    with run.database(findings=["note_id", "patient_id", "date", *FINDING.names]) as database:
        count = write_rows(path, PATIENTS, rows(database), for_spreadsheets=True)
        (nameless,) = database.execute("SELECT count(*) FROM findings WHERE patient_id IS NULL").fetchone()
    lines = [f"{count:,} rows, one per patient and category."]
    if nameless:
        lines.append(f"{nameless:,} findings are left out, because their notes have no patient id.")
    if unordered:
        lines.append(
            f"{unordered:,} rows have no first and last date, because their dates are ambiguous or unreadable. "
            "Write the notes' dates as 2024-01-31."
        )
    return lines


def _summarise(best_first: Iterator[sqlite3.Row]) -> tuple[Row, set[str]]:
    """One patient's findings of one category as a row, and their dates."""
    row: Row = {"findings": 0, "adverse_findings": 0}
    notes: set[str] = set()
    tags, dates, adverse = set(), set(), set()
    for finding in best_first:
        if not notes:
            row |= {name: finding[name] for name in ("patient_id", "category", *_EVIDENCE)}
        row["findings"] += 1
        row["adverse_findings"] += finding["adverse"] or 0
        notes.add(finding["note_id"])
        tags.add(tag_name(finding))
        dates.add(finding["date"])
        adverse.add(finding["adverse"])
    any_adverse = True if 1 in adverse else None if None in adverse else False
    if any_adverse is None:
        row["adverse_findings"] = None
    return row | {"notes": len(notes), "any_adverse": any_adverse, "tags": ",".join(sorted(tags))}, dates - {None}
