"""Measure a model on labelled sentences."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from sdoh_ray.cascade import Cascade, Tally, present
from sdoh_ray.data.labelled import Example, category_matrix, targets
from sdoh_ray.data.splits import codes
from sdoh_ray.evaluation.metrics import add_intervals, score_labels
from sdoh_ray.labels import LabelSet

_WORST = 40


@dataclass(frozen=True)
class Predictions:
    """Matrices of a row per sentence. One that a gate dropped has scores of zero."""

    scores: np.ndarray  # by category, as are the next two
    categories: np.ndarray
    adverse: np.ndarray
    outputs: np.ndarray  # by output of the label set
    passed: np.ndarray

    @classmethod
    def make(cls, model: Cascade, texts: Sequence[str], tally: Tally) -> "Predictions":
        labels = model.labeller.labels
        sentences = pa.table({"row": np.arange(len(texts)), "sentence": pa.array(texts, pa.large_string())})
        passed = model.margins(sentences["sentence"], tally) >= 0
        findings, given = model.label(sentences.filter(passed), tally)
        scores = np.zeros((len(texts), len(labels.categories)))
        scores[passed] = given[:, : scores.shape[1]]
        adverse, outputs = np.zeros(scores.shape, bool), np.zeros((len(texts), len(labels.outputs)), bool)
        for found in findings.filter(findings["category"].is_valid()).to_pylist():
            outputs[found["row"], [tag[:2] == (found["category"], found["attribute"]) for tag in labels.outputs]] = True
            adverse[found["row"], list(labels.categories).index(found["category"])] |= bool(found["adverse"])
        return cls(scores, present(model.labeller, scores), adverse, outputs, passed)


def evaluate(model: Cascade, examples: Sequence[Example], truth_labels: LabelSet) -> tuple[dict[str, Any], list[dict]]:
    """The metrics, and the worst errors."""
    labels = model.labeller.labels
    names, texts = list(labels.categories), [example.text for example in examples]
    groups = codes([example.group or example.text for example in examples])
    model.warm_up()
    tally, started = Tally(), time.perf_counter()
    predicted = Predictions.make(model, texts, tally)
    seconds = time.perf_counter() - started
    truth = category_matrix(examples, labels)

    def scored(truth: np.ndarray, predicted: np.ndarray, names: Sequence[str], rows: Any = slice(None)) -> dict:
        return add_intervals(
            score_labels(truth[rows], predicted[rows], names), truth[rows], predicted[rows], groups[rows]
        )

    result = {
        "model_fingerprint": model.fingerprint,
        "sentences": len(examples),
        "unanswered": int(np.isnan(predicted.scores[:, 0]).sum()),
        **scored(truth, predicted.categories, names),
        "any": scored(truth.max(1, keepdims=True), predicted.categories.max(1, keepdims=True), ["any"])["micro"],
        "stages": _stages(model, tally, texts, truth),
        "sentences_per_second": len(examples) / seconds,
    }
    adverse, is_known = _adverse(examples, truth_labels, names)
    if any(tag.adverse for tag in labels.outputs) and adverse[is_known].any():
        result["adverse"] = scored(adverse, predicted.adverse, names, is_known)
    columns = [i for i, tag in enumerate(labels.outputs) if tag.attribute]
    wanted = targets(examples, labels)
    is_open = np.isnan(wanted[:, columns]) & truth[:, [names.index(labels.outputs[i].category) for i in columns]]
    if (wanted[~is_open.any(axis=1)][:, columns] == 1).any():
        tags = [labels.outputs[i].name for i in columns]
        result["attributes"] = scored(
            wanted[:, columns] == 1, predicted.outputs[:, columns], tags, ~is_open.any(axis=1)
        )
    if pairs := [i for i, example in enumerate(examples) if example.variant and example.tags]:
        varied = Predictions.make(model, [str(examples[i].variant) for i in pairs], Tally())
        flips = (varied.categories != predicted.categories[pairs]).any(axis=1)
        draws = np.random.default_rng(0).binomial(len(flips), flips.mean(), 2000) / len(flips)
        result["flips"] = {
            "pairs": len(pairs),
            "rate": float(flips.mean()),
            "interval": np.percentile(draws, [2.5, 97.5]).tolist(),
        }
    return result, _worst_errors(texts, names, truth, predicted)


def _adverse(examples: Sequence[Example], labels: LabelSet, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Which categories of each example are adverse, and which examples say so for all of theirs."""
    adverse, is_known = np.zeros((len(examples), len(names)), bool), np.ones(len(examples), bool)
    for row, example in enumerate(examples):
        for category, mark in example.adverse or [labels.tags[name][::2] for name in example.tags]:
            is_known[row] &= mark is not None
            if mark and category in names:
                adverse[row, names.index(category)] = True
    return adverse, is_known


def _stages(model: Cascade, tally: Tally, texts: list[str], truth: np.ndarray) -> dict[str, dict[str, float]]:
    """Each stage's counts, and for a gate the true labels that it dropped."""
    stages = tally.stages(*model.gates, "labeller")
    rows = np.flatnonzero(truth.any(axis=1))
    for name, gate in model.gates.items():
        alone = replace(model, gates={name: gate})
        passed = alone.margins(pa.array([texts[row] for row in rows], pa.large_string()), Tally()) >= 0
        stages[name]["lost"] = int(truth[rows[~passed]].sum())
        rows = rows[passed]
    return stages


def _worst_errors(texts: list[str], names: list[str], truth: np.ndarray, predicted: Predictions) -> list[dict]:
    wrongness = np.nan_to_num(np.abs(truth - predicted.scores), nan=1)
    cells = sorted(np.argwhere(truth != predicted.categories).tolist(), key=lambda cell: -wrongness[tuple(cell)])
    return [
        {
            "text": texts[row],
            "category": names[column],
            "error": "false alarm" if not truth[row, column] else "missed" if predicted.passed[row] else "gated out",
            "score": float(predicted.scores[row, column]),
        }
        for row, column in cells[:_WORST]
    ]
