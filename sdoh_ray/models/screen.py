"""The screen: look up a short vector per word piece, take their maximum, apply a tiny network."""

from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from sdoh_ray.models.folder import TOKENIZER, WEIGHTS, StageConfig, check_files
from sdoh_ray.models.windows import sigmoid


class ScreenConfig(StageConfig):
    kind: Literal["screen"] = "screen"


class Bags(NamedTuple):
    """Bag `i` holds `items[offsets[i]:offsets[i + 1]]`."""

    items: np.ndarray
    offsets: np.ndarray

    def pool(self, table: np.ndarray) -> np.ndarray:
        """Each bag's maximum over its rows of `table`, and zero."""
        sizes = np.diff(self.offsets)
        pooled = np.zeros((len(sizes), table.shape[1]), np.float32)
        order = np.argsort(sizes, kind="stable")
        for bags in np.split(order, np.flatnonzero(np.diff(sizes[order])) + 1):  # a step per size of bag
            items = self.items[self.offsets[bags] + np.arange(sizes[bags[0]])[:, None]]
            pooled[bags] = table[items].max(axis=0, initial=0)
        return pooled


def word_bags(sentences: pa.Array, tokenizer: Tokenizer) -> tuple[Bags, Bags]:
    """Sentences as bags of distinct words, and those words as bags of pieces: each is tokenized once."""
    split = pc.utf8_split_whitespace(pc.utf8_lower(sentences))
    words = pc.dictionary_encode(split.flatten())
    spaced = [f" {word}" for word in words.dictionary.to_pylist()]
    pieces = [encoding.ids for encoding in tokenizer.encode_batch_fast(spaced, add_special_tokens=False)]
    return (
        Bags(words.indices.to_numpy(), split.offsets.to_numpy()),
        Bags(np.fromiter(chain.from_iterable(pieces), np.int64), np.cumsum([0, *map(len, pieces)])),
    )


class Screen:
    def __init__(self, folder: Path) -> None:
        check_files(folder)
        self.folder = folder
        config = ScreenConfig.read(folder)
        self.labels = config.labels
        self.thresholds = config.thresholds

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self.folder / TOKENIZER))

    @cached_property
    def weights(self) -> dict[str, np.ndarray]:
        return {name: array.astype(np.float32) for name, array in load_file(self.folder / WEIGHTS).items()}

    def prepare(self) -> None:
        """The folder holds all that a screen needs."""

    def scores(self, sentences: pa.Array) -> np.ndarray:
        weights = self.weights
        words, pieces = word_bags(sentences, self.tokenizer)
        pooled = words.pool(pieces.pool(weights["table"]))
        hidden = np.maximum(pooled @ weights["hidden.weight"].T + weights["hidden.bias"], 0)
        return sigmoid(hidden @ weights["output.weight"].T + weights["output.bias"])
