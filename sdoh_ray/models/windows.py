"""A sentence longer than a model's window is scored in overlapping windows, whose logits are then joined."""

import numpy as np
from tokenizers import Encoding, Tokenizer

from sdoh_ray.models.folder import StageConfig


def windowed(tokenizer: Tokenizer, window: int) -> Tokenizer:
    tokenizer.no_padding()
    tokenizer.enable_truncation(window, stride=window // 4)
    tokenizer.encode_special_tokens = True  # "[SEP]" or "<|eot_id|>" in a note is text like any other
    return tokenizer


def windows_of(sentences: list[Encoding]) -> tuple[list[Encoding], np.ndarray]:
    """All the windows, and where each sentence's first one is among them."""
    windows: list[Encoding] = []
    firsts = []
    for encoding in sentences:
        firsts.append(len(windows))
        windows += [encoding, *encoding.overflowing]
    return windows, np.array(firsts)


def best_window(logits: np.ndarray, firsts: np.ndarray, config: StageConfig) -> np.ndarray:
    """Each category's highest logit, and each attribute's among the windows that have its category."""
    if len(firsts) == len(logits):
        return logits
    logits = logits.copy()
    sizes = np.diff(firsts, append=len(logits))
    for column, category in enumerate(config.labels.categories):
        highest = np.repeat(np.maximum.reduceat(logits[:, column], firsts), sizes)
        absent = logits[:, column] < np.minimum(highest, logit(config.thresholds[column]))
        logits[np.ix_(absent, config.labels.attribute_columns(category))] = -np.inf
    return np.maximum.reduceat(logits, firsts)


def logit(probability: float) -> float:
    return float(np.log(probability / (1 - probability)))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits.clip(-80, 80)))
