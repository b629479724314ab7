"""The NOTE_NLP table of the OMOP Common Data Model 5.4."""

import re
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import pyarrow as pa

from sdoh_ray.batch.exports.scored import Row, ScoredRun, tag_name
from sdoh_ray.batch.exports.writing import write_rows
from sdoh_ray.errors import UserError

NOTE_NLP = pa.schema(
    {
        "note_nlp_id": pa.int32(),
        "note_id": pa.int32(),
        "section_concept_id": pa.int32(),
        "snippet": pa.string(),
        "offset": pa.string(),
        "lexical_variant": pa.string(),
        "note_nlp_concept_id": pa.int32(),
        "note_nlp_source_concept_id": pa.int32(),
        "nlp_system": pa.string(),
        "nlp_date": pa.date32(),
        "nlp_datetime": pa.timestamp("s"),
        "term_exists": pa.string(),
        "term_temporal": pa.string(),
        "term_modifiers": pa.string(),
    }
)
_TEXT_BYTES = 250  # some databases count characters and some bytes; this fits both
_FORMULA_MARKS = re.compile(r"[\s=+\-@]*")


def write_omop(run: ScoredRun, path: Path) -> list[str]:
    finished = datetime.fromisoformat(run.summary["finished"]).replace(tzinfo=None)
    shared = {
        "note_nlp_concept_id": 0,
        "note_nlp_source_concept_id": 0,
        "nlp_system": f"sdoh-ray {version('sdoh-ray')} model {run.summary['model_fingerprint']}",
        "nlp_date": finished.date(),
        "nlp_datetime": finished,
        "term_exists": "Y",
    }
    rows = (shared | _row(number, finding) for number, finding in enumerate(run.rows("findings"), 1))
    return [f"{write_rows(path, NOTE_NLP, rows, for_spreadsheets=False):,} rows of NOTE_NLP."]


def _row(number: int, finding: Row) -> Row:
    sentence = finding["sentence"] or ""
    # A guard against formulas would be loaded as text. Starting after the marks is safe for both readers.
    skipped = _FORMULA_MARKS.match(sentence).end()  # type: ignore[union-attr]
    snippet = _fitted(sentence[skipped:].replace("\0", " "))
    modifiers = {name: finding[name] for name in ("category", "attribute", "adverse", "score")}
    if finding["adverse"] is not None:
        modifiers["adverse"] = str(finding["adverse"]).lower()
    return {
        "note_nlp_id": number,
        "note_id": _integer(finding["note_id"]),
        "snippet": snippet or None,
        "offset": str(finding["start"] + skipped),
        "lexical_variant": snippet or _fitted(tag_name(finding)),
        "term_modifiers": ";".join(f"{name}={value}" for name, value in modifiers.items() if value is not None),
    }


def _fitted(text: str) -> str:
    return text.encode()[:_TEXT_BYTES].decode(errors="ignore")


def _integer(note_id: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,30}", note_id.strip()) or not -(2**31) <= int(note_id) < 2**31:
        shown = f" {note_id!r}" if re.fullmatch(r"\S{1,80}", note_id) else ""  # or it may be misplaced text
        raise UserError(
            f"The note id{shown} is not a 32-bit integer, as NOTE_NLP's note_id must be. "
            "Score OMOP's NOTE table, or name a column of its ids with --id-column."
        )
    return int(note_id)
