"""Precision, recall and F1, by scikit-learn."""

from collections.abc import Sequence

import numpy as np
from sklearn.metrics import precision_recall_fscore_support

NONE = "no SDoH"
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
        name: scores([column], "micro")
        | {"support": int(counts[column]), "rare": bool(counts[column] < RARE)}
        for column, name in enumerate([*names, NONE])
    }
    return {"labels": labels, **averages(range(len(names))), "with_none": averages(range(len(names) + 1))}


def f1_by_column(truth: np.ndarray, predicted: np.ndarray, axis: int = 0) -> np.ndarray:
    """F1 alone, for loops in which scikit-learn's checks would take most of the time."""
    return 2 * (truth & predicted).sum(axis) / np.maximum(truth.sum(axis) + predicted.sum(axis), 1)
