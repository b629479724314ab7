"""Sentences for a person to correct, in the form that training and evaluation read."""

import codecs
from collections.abc import Callable, Iterator
from heapq import nsmallest
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from sdoh_ray.batch.exports.scored import Row, ScoredRun, lot, tag_name
from sdoh_ray.batch.exports.writing import write_rows
from sdoh_ray.errors import UserError

RANDOM_SHARE = 0.2
REVIEW = pa.schema(
    {
        "why": pa.string(),
        "text": pa.string(),
        "tags": pa.string(),
        "score": pa.float64(),
        "note_id": pa.string(),
        "patient_id": pa.string(),
        "start": pa.int64(),
        "end": pa.int64(),
    }
)


class Sentence(NamedTuple):
    margin: float  # how far its closest score is from a threshold
    lot: bytes
    place: tuple[str, int]
    row: Row


def write_review(run: ScoredRun, path: Path, size: int) -> list[str]:
    if not run.has_text:
        raise UserError("A review needs the sentences. Leave out --no-text, both here and when scoring.")
    uncertain: list[Sentence] = []
    drawn: list[Sentence] = []
    for sentences in _sentences(run):
        uncertain = _lowest(size - round(size * RANDOM_SHARE), uncertain + sentences, lambda s: (s.margin, s.lot))
        drawn = _lowest(size, drawn + sentences, lambda s: s.lot)
    taken = {sentence.lot for sentence in uncertain}
    drawn = [sentence for sentence in drawn if sentence.lot not in taken][: size - len(uncertain)]
    rows = [s.row | {"why": why} for why, some in (("uncertain", uncertain), ("random", drawn)) for s in some]
    write_rows(path, REVIEW, rows, for_spreadsheets=True)
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())  # or Excel misreads accents, and saves them so
    return [
        f"{len(uncertain):,} uncertain sentences and {len(drawn):,} random ones.",
        "Correct the column `tags`, save it as CSV UTF-8, and give it to `sdoh train` or `sdoh evaluate`.",
    ]


def _sentences(run: ScoredRun) -> Iterator[list[Sentence]]:
    thresholds: dict[str, float] = run.summary["thresholds"]
    for part in run.parts("findings"):
        by_text: dict[str, list[Row]] = {}
        for finding in part:
            by_text.setdefault(finding["sentence"], []).append(finding)
        yield [
            _sentence(
                *min(
                    ((abs(found["score"] - thresholds[found["category"]]), found) for found in findings),
                    key=lambda pair: (pair[0], pair[1]["note_id"], pair[1]["start"]),
                ),
                tags=",".join(sorted(set(map(tag_name, findings)))),
            )
            for findings in by_text.values()
        ]
    # A negative has its best score without the category, so it is held against the next threshold up.
    for part in run.parts("negatives"):
        yield [
            _sentence(min((t - row["score"] for t in thresholds.values() if t >= row["score"]), default=0), row)
            for row in part
        ]


def _sentence(margin: float, row: Row, tags: str = "") -> Sentence:
    text = " ".join(row["sentence"].split())
    return Sentence(margin, lot(text), (row["note_id"], row["start"]), row | {"text": text, "tags": tags})


def _lowest(count: int, sentences: list[Sentence], key: Callable[[Sentence], Any]) -> list[Sentence]:
    """Each text once, from the first of its notes, so that the order of the parts does not matter."""
    distinct = {s.lot: s for s in sorted(sentences, key=lambda s: (s.margin, s.place), reverse=True)}
    return nsmallest(count, distinct.values(), key)
