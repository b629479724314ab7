"""What this process can compute on, and batches that suit it."""

import shutil
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np


@cache
def has_gpu() -> bool:
    if shutil.which("nvidia-smi") is None:  # spares CPU machines the import of PyTorch
        return False
    import torch

    return torch.cuda.is_available()


def token_batches(lengths: Sequence[int] | np.ndarray, tokens: int, padded: bool) -> Iterator[np.ndarray]:
    """Indexes in batches of about `tokens` tokens, of similar length if `padded` and else of equal length."""
    lengths = np.asarray(lengths)
    order = np.argsort(-lengths, kind="stable")
    start = 0
    while start < len(order):
        longest = lengths[order[start]]
        batch = order[start : start + max(1, tokens // longest)]
        batch = batch[lengths[batch] >= (0.75 * longest if padded else longest)]
        yield batch
        start += len(batch)


def pad(rows: Sequence[Sequence[int]], value: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Token ids padded on the right, and the mask of the real ones."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, value, np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask
