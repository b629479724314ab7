"""The cascade: gates decide which sentences reach the labeller, whose scores become findings."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, SupportsFloat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sdoh_ray.errors import UserError
from sdoh_ray.labels import LabelSet
from sdoh_ray.sentences import sentence_table

UNANSWERED = "the labeller's reply could not be parsed"


@dataclass(frozen=True, slots=True)
class Finding:
    """One tag on one sentence. `score` is the probability of the category."""

    start: int
    end: int
    sentence: str
    category: str
    attribute: str | None
    adverse: bool | None
    score: float
    note_id: str | None = None


FINDING = pa.schema(
    {
        "start": pa.int64(),
        "end": pa.int64(),
        "sentence": pa.string(),
        "category": pa.string(),
        "attribute": pa.string(),
        "adverse": pa.bool_(),
        "score": pa.float64(),
    }
)


class Stage(Protocol):
    """Sentences in, scores out. Making one is cheap: weights load on first use."""

    folder: Path
    labels: LabelSet
    thresholds: list[float]  # one per category

    def prepare(self) -> None:
        """Fetch and build what this machine lacks, without holding it in memory."""

    def scores(self, sentences: pa.Array) -> np.ndarray:
        """A probability per sentence and output of `labels`; a row of NaN where it has no answer."""


class Tally(defaultdict[str, float]):
    """Counts and seconds by names such as `screen.passed`. Tallies of batches add up to a run's."""

    def __init__(self, counts: dict[str, float] | None = None) -> None:
        super().__init__(float, counts or {})

    def __reduce__(self) -> tuple:
        return Tally, (dict(self),)

    def add(self, other: Mapping[str, SupportsFloat]) -> None:
        for name, amount in other.items():
            self[name] += float(amount)

    def stages(self, *names: str) -> dict[str, dict[str, float]]:
        return {
            name: {
                "sentences": int(self[f"{name}.sentences"]),
                "passed": int(self[f"{name}.passed"]),
                "seconds": round(self[f"{name}.seconds"], 3),
            }
            for name in names
        }

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self[f"{stage}.seconds"] += time.perf_counter() - started


@dataclass(frozen=True)
class Gate:
    """A stage that passes a sentence when any of its categories reaches the threshold."""

    stage: Stage
    threshold: float

    def scores(self, sentences: pa.Array) -> np.ndarray:
        """Each sentence's highest score. One that the stage could not answer passes."""
        return np.nan_to_num(score_once(self.stage, sentences)[:, : len(self.stage.thresholds)].max(axis=1), nan=1)

    def margins(self, sentences: pa.Array) -> np.ndarray:
        """How far above (or below) passing each sentence is, as the log of a ratio."""
        tiny = 1e-30  # so that a threshold of zero passes a score of zero
        return np.log((self.scores(sentences).astype(float) + tiny) / (self.threshold + tiny))


@dataclass(frozen=True)
class Cascade:
    """A model as users see it: a labeller behind no, one or two gates."""

    labeller: Stage
    gates: dict[str, Gate]
    folder: Path
    fingerprint: str
    budget: float = 0.0  # the share of the labeller's findings that the gates were calibrated to lose

    def score(self, text: str, note_id: str | None = None) -> list[Finding]:
        """The findings of one note."""
        return findings_by_note(self.find(sentence_table(_texts([text]))), [note_id])[0]

    def classify(self, sentences: Iterable[str]) -> list[list[Finding]]:
        """The findings of each sentence."""
        if isinstance(sentences, str):
            raise UserError("classify takes a list of sentences. For a note, call score.")
        texts = _texts(sentences)
        return findings_by_note(self.find(sentence_table(texts, whole=True)), [None] * len(texts))

    def prepare(self) -> None:
        for stage in (*(gate.stage for gate in self.gates.values()), self.labeller):
            stage.prepare()

    def warm_up(self, gates: bool = True, labeller: bool = True) -> None:
        """Load weights now, and not under the first note."""
        for stage in [gate.stage for gate in self.gates.values()] * gates + [self.labeller] * labeller:
            score_once(stage, pa.array(["The patient is well."]))

    def find(self, sentences: pa.Table, tally: Tally | None = None) -> pa.Table:
        """Both steps: a table of sentences in, a table of findings out."""
        tally = Tally() if tally is None else tally
        return self.label(sentences.filter(self.margins(sentences["sentence"], tally) >= 0), tally)[0]

    def margins(self, sentences: pa.Array, tally: Tally) -> np.ndarray:
        """Step one. A sentence passes at zero or more; below that, the margin is of the gate that dropped it."""
        margins = np.zeros(len(sentences))
        for name, gate in self.gates.items():
            reached = margins >= 0
            with tally.timing(name):
                margins[reached] = gate.margins(sentences.filter(reached))
            tally.add({f"{name}.sentences": int(reached.sum()), f"{name}.passed": int((margins >= 0).sum())})
        return margins

    def label(self, sentences: pa.Table, tally: Tally) -> tuple[pa.Table, np.ndarray]:
        """Step two: the findings of sentences that passed, and the scores that they came from."""
        with tally.timing("labeller"):
            scores = score_once(self.labeller, sentences["sentence"])
        tally.add(
            {
                "labeller.sentences": len(scores),
                "labeller.passed": present(self.labeller, scores).any(1).sum(),
            }
        )
        return decode(self.labeller, sentences, scores), scores


def split_notes(texts: list[str], whole: bool, tally: Tally) -> pa.Table:
    with tally.timing("split"):
        sentences = sentence_table(texts, whole)
    tally.add({"split.sentences": len(sentences), "split.passed": len(sentences)})
    return sentences


def score_once(stage: Stage, sentences: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A stage's scores, with hard wraps undone and each distinct sentence scored once."""
    if len(sentences) == 0:
        return np.zeros((0, len(stage.labels.outputs)), np.float32)
    words = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(sentences.cast(pa.large_string())))
    flat = pc.binary_join(words, pa.scalar(" ", pa.large_string()))
    distinct = pc.unique(flat)
    return stage.scores(distinct)[pc.index_in(flat, distinct).to_numpy()]


def present(stage: Stage, scores: np.ndarray) -> np.ndarray:
    """Which categories each sentence has."""
    return scores[:, : len(stage.thresholds)] >= stage.thresholds


def decode(stage: Stage, sentences: pa.Table, scores: np.ndarray) -> pa.Table:
    """Each row of `sentences` once per tag, or once with a null category if it went unanswered."""
    labels = stage.labels
    chosen = np.zeros(scores.shape, bool)
    for column, (category, has) in enumerate(zip(labels.categories, present(stage, scores).T, strict=True)):
        if attributes := labels.attribute_columns(category):
            given = scores[:, attributes]  # each is a probability given the category
            likely = (given >= 0.5) | (given == given.max(axis=1, keepdims=True))
            chosen[:, attributes] = has[:, None] & likely
        else:
            chosen[:, column] = has
    unanswered = np.isnan(scores[:, 0])
    chosen[unanswered, 0] = True

    rows, columns = np.nonzero(chosen)
    tags = pa.Table.from_pylist(
        [tag._asdict() for tag in labels.outputs], pa.schema(map(FINDING.field, labels.outputs[0]._fields))
    ).take(pa.array(columns, mask=unanswered[rows]))
    parents = np.array([list(labels.categories).index(tag.category) for tag in labels.outputs])
    score = scores[rows, parents[columns]].astype(float).round(4)
    return pa.table(
        [*sentences.take(rows).columns, *tags.columns, score],
        [*sentences.column_names, *tags.column_names, "score"],
    )


def findings_by_note(findings: pa.Table, note_ids: list[str | None]) -> list[list[Finding]]:
    grouped: list[list[Finding]] = [[] for _ in note_ids]
    for note, row in zip(findings["note"].to_pylist(), findings.select(FINDING.names).to_pylist(), strict=True):
        if row["category"] is None:
            raise UserError(f"For text {note + 1}, {UNANSWERED}. Use a model with constrained=true.")
        grouped[note].append(Finding(**row, note_id=note_ids[note]))
    return grouped


def is_unicode(text: str) -> bool:
    """False where bytes did not decode, or JSON held half a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _texts(texts: Iterable[str]) -> list[str]:
    texts = list(texts)
    for number, text in enumerate(texts, 1):
        if not (isinstance(text, str) and is_unicode(text)):
            raise UserError(f"Text {number} is not valid Unicode. Give UTF-8 input, or from Python a str.")
    return texts
