"""Precision, recall and F1, by scikit-learn."""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.metrics import precision_recall_fscore_support

NONE = "no SDoH"
_RESAMPLES = 1000
RARE = 10  # with fewer examples than this, a label's score says little


def score_labels(truth: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> dict:
    """Scores per label and averaged, from two boolean matrices of a column per label.

    `macro` averages the labels that the truth has. The averages under `with_none` are the paper's, which
    count "no SDoH" as one more label.
    """
    truth, predicted = (np.column_stack([matrix, ~matrix.any(axis=1)]) for matrix in (truth, predicted))
    counts = truth.sum(axis=0)

    def scores(columns: Sequence[int], average: str) -> dict[str, float]:
        values = (0, 0, 0)
        if len(columns):
            values = precision_recall_fscore_support(
                truth, predicted, labels=columns, average=average, zero_division=0
            )[:3]
        return dict(zip(("precision", "recall", "f1"), map(float, values), strict=True))

    def averages(columns: range) -> dict[str, dict[str, float]]:
        return {
            "micro": scores(columns, "micro"),
            "macro": scores([column for column in columns if counts[column]], "macro"),
            "weighted": scores(columns, "weighted"),
        }

    labels = {
        name: scores([column], "micro") | {"support": int(counts[column]), "rare": bool(counts[column] < RARE)}
        for column, name in enumerate([*names, NONE])
    }
    return {"labels": labels, **averages(range(len(names))), "with_none": averages(range(len(names) + 1))}


def f1_by_column(truth: np.ndarray, predicted: np.ndarray, axis: int = 0) -> np.ndarray:
    """F1 alone, for loops in which scikit-learn's checks would take most of the time."""
    return 2 * (truth & predicted).sum(axis) / np.maximum(truth.sum(axis) + predicted.sum(axis), 1)


def add_intervals(scores: dict, truth: np.ndarray, predicted: np.ndarray, groups: np.ndarray) -> dict:
    """Give each F1 a 95% bootstrap interval. A group, such as a note's sentences, is drawn as a whole."""
    counts = np.zeros((groups.max() + 1, 2, truth.shape[1]))
    np.add.at(counts, groups, np.stack([2 * (truth & predicted), 1 * truth + predicted], axis=1))
    counts, size = counts[counts.any(axis=(1, 2))], len(counts)  # the other groups add nothing to any F1
    shares = [1 / size] * len(counts) + [1 - len(counts) / size]
    draws = np.random.default_rng(0).multinomial(size, shares, _RESAMPLES)[:, :-1]
    doubled_hits, totals = np.tensordot(draws, counts, 1).transpose(1, 0, 2)
    with np.errstate(invalid="ignore"), warnings.catch_warnings(action="ignore"):  # a draw may lack a label
        f1 = doubled_hits / totals
        sampled = [
            *zip(scores["labels"].values(), f1.T, strict=False),
            (scores["micro"], doubled_hits.sum(axis=1) / totals.sum(axis=1)),
            (scores["macro"], np.nanmean(f1[:, truth.any(axis=0)], axis=1)),
        ]
        for score, values in sampled:
            score["f1_interval"] = np.nan_to_num(np.nanpercentile(values, [2.5, 97.5])).tolist()
    return scores
