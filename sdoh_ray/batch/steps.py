"""The cascade's two steps on a block of notes. A note stays one row, and its findings are nested in it."""

import json
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sdoh_ray.batch import audit
from sdoh_ray.cascade import FINDING, UNANSWERED, Cascade, Tally, present, split_notes
from sdoh_ray.data.notes import NOTES
from sdoh_ray.errors import SentenceError, UserError
from sdoh_ray.isolation import isolated

IDS = ("note_id", "patient_id", "date")
NEGATIVE = pa.schema(map(FINDING.field, ("start", "end", "sentence", "score")))
SCORED = pa.schema(
    [
        *NOTES,
        ("sentences", pa.int64()),
        ("tally", pa.string()),
        ("findings", pa.list_(pa.struct(FINDING))),
        ("negatives", pa.list_(pa.struct(NEGATIVE))),
    ]
)
_NEAR_MISS = 0.2


def select(model: Cascade, notes: pa.Table, whole: bool) -> pa.Table:
    """Split and gate. Adds `sentences`, a count, and `selected`, those that the labeller must see."""
    tally = Tally()
    sentences = split_notes(notes["text"].to_pylist(), whole, tally)
    margins = model.margins(sentences["sentence"], tally)
    weights = audit.sample(sentences, margins, tally)
    selected = sentences.append_column("weight", pa.array(weights)).filter((margins >= 0) | (weights > 0))
    return _with(
        notes,
        text=pc.if_else(notes["converted"], notes["text"], None),
        sentences=np.bincount(sentences["note"], minlength=len(notes)),
        selected=_nest(selected, len(notes)),
        tally=_carry(tally, len(notes)),
    )


def label(model: Cascade, notes: pa.Table) -> pa.Table:
    """Adds `findings`, and `negatives`: near misses and audited sentences, which are worth a review."""
    tally = total(notes)
    selected = unnest(notes, "selected")
    weights = selected["weight"].to_numpy()
    selected = selected.append_column("index", pa.array(np.arange(len(selected))))
    found, scores = model.label(selected, tally)

    counts = np.bincount(found.filter(found["category"].is_valid())["index"], minlength=len(selected))
    audit.count(weights[weights > 0], counts[weights > 0], tally)
    tally.add(
        {
            "labeller.sentences": -np.count_nonzero(weights),
            "labeller.passed": -np.count_nonzero(weights * counts),
        }
    )
    found = found.filter(pc.field("weight") == 0)

    best = scores[:, : len(model.labeller.thresholds)].max(axis=1).astype(float).round(4)
    is_negative = ~present(model.labeller, scores).any(axis=1) & ((best >= _NEAR_MISS) | (weights > 0))
    negatives = selected.append_column("score", pa.array(best)).filter(is_negative & ~np.isnan(best))
    unanswered = np.isin(np.arange(len(notes)), found.filter(found["category"].is_null())["note"])
    return _with(
        notes.drop_columns("selected"),
        reason=pc.if_else(unanswered, UNANSWERED, notes["reason"]),
        findings=_nest(found.select(["note", *FINDING.names]), len(notes)),
        negatives=_nest(negatives.select(["note", *NEGATIVE.names]), len(notes)),
        tally=_carry(tally, len(notes)),
    ).cast(SCORED)


def isolating(step: Callable[[pa.Table], pa.Table], notes: pa.Table, model_works: Callable[[], None]) -> pa.Table:
    """Run a step so that a note that breaks it is rejected alone. A broken model still stops the run."""

    def check(error: Exception) -> None:
        if isinstance(error, UserError | OSError) and not isinstance(error, SentenceError):
            raise error
        model_works()

    def reject(note: pa.Table, failure: str) -> pa.Table:
        emptied = {"text": pa.array([""], NOTES.field("text").type), "reason": [f"scoring failed ({failure})"]}
        if "selected" in note.column_names:
            emptied["selected"] = pa.array([[]], note["selected"].type)
        return step(_with(note, **emptied))

    return pa.concat_tables(isolated(step, notes, check, reject))


def total(notes: pa.Table) -> Tally:
    tally = Tally()
    for carried in notes["tally"].drop_null().to_pylist():
        tally.add(json.loads(carried))
    return tally


def flatten(notes: pa.Table, column: str) -> pa.Table:
    """A row per nested finding (or negative), with its note's ids."""
    rows = unnest(notes, column)
    ids = notes.select(IDS).take(rows["note"])
    return _with(ids.select(IDS[:1]), **_columns(rows.drop_columns("note")), **_columns(ids.select(IDS[1:])))


def unnest(notes: pa.Table, column: str) -> pa.Table:
    lists = notes[column].combine_chunks()
    return pa.Table.from_struct_array(lists.flatten()).add_column(0, "note", lists.value_parent_indices())


def _nest(rows: pa.Table, notes: int) -> pa.Array:
    offsets = np.searchsorted(rows["note"], np.arange(notes + 1))
    columns = [column.combine_chunks() for column in rows.columns[1:]]
    return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(columns, rows.column_names[1:]))


def _carry(tally: Tally, notes: int) -> pa.Array:
    """A block's tally rides on its first row, so tables can be joined and their tallies added."""
    return pa.concat_arrays([pa.array([json.dumps(tally)]), pa.nulls(notes - 1, pa.string())])


def _columns(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    return dict(zip(table.column_names, table.columns, strict=True))


def _with(table: pa.Table, **columns: object) -> pa.Table:
    return pa.table(_columns(table) | columns)


class Scorer:
    """One or both steps, on a model that is loaded once."""

    def __init__(
        self,
        open_model: Callable[[], Cascade],
        whole: bool = False,
        gates: bool = True,
        labeller: bool = True,
    ) -> None:
        model = open_model()
        self.warm_up = lambda: model.warm_up(gates, labeller)
        self.steps = [lambda notes: select(model, notes, whole)] * gates + [
            lambda notes: label(model, notes)
        ] * labeller
        self.warm_up()

    def __call__(self, notes: pa.Table) -> pa.Table:
        for step in self.steps:
            notes = isolating(step, notes, self.warm_up)
        return notes
