"""What this process can compute on, and batches that suit it."""

import shutil
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

_LINE_TOKENS = 256  # attention over a whole line is then about 1% of Llama 8B's arithmetic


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


def packed_batches(lengths: Sequence[int], tokens: int, shared: int = 0) -> Iterator[list[list[int]]]:
    """Indexes end to end in lines of one width, about `tokens` tokens a batch if each line has `shared` more."""
    length = lengths.__getitem__
    waiting = sorted(range(len(lengths)), key=length)
    while waiting:
        width = max(_LINE_TOKENS, length(waiting[-1]))
        lines: list[list[int]] = []
        while waiting and len(lines) < max(1, tokens // (shared + width)):
            line, room = [], width
            while fitting := bisect_right(waiting, room, key=length):
                line.append(waiting.pop(fitting - 1))
                room -= length(line[-1])
            lines.append(line)
        yield lines


def pad(rows: Sequence[Sequence[int]], value: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Token ids padded on the right, and the mask of the real ones."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, value, np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask
