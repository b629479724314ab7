"""From the validation sentences: how far to trust a model's logits, and where each category's threshold lies."""

import numpy as np

from sdoh_ray.evaluation.metrics import RARE, f1_by_column


def best_temperature(truth: np.ndarray, logits: np.ndarray) -> float:
    """What to divide logits by, so that scores read as probabilities. It never makes a model surer."""
    if truth.sum() < RARE:
        return 1.0
    grid = np.arange(1, 3.01, 0.05).round(2)
    wrongness = np.where(truth, -logits, logits)
    return float(grid[np.argmin([np.logaddexp(0, wrongness / temperature).sum() for temperature in grid])])


def best_threshold(truth: np.ndarray, scores: np.ndarray) -> float:
    """The threshold with the best F1. Leaving 0.5 must gain more than a few sentences could by chance."""
    if truth.sum() < RARE:
        return 0.5
    grid = np.arange(0.15, 0.86, 0.05).round(2)
    f1 = f1_by_column(np.broadcast_to(truth, (len(grid), len(truth))), scores >= grid[:, None], axis=1)
    return float(grid[np.argmax(f1 - np.abs(grid - 0.5) / np.sqrt(truth.sum()))])
