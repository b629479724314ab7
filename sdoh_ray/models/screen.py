"""The screen: look up a short vector per word piece, mix neighbours, take the maximum, apply a tiny network."""

from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from sdoh_ray.models.devices import token_batches
from sdoh_ray.models.folder import TOKENIZER, WEIGHTS, StageConfig, check_files
from sdoh_ray.models.windows import sigmoid

_BATCH_PIECES = 2048  # so that a batch stays in the CPU's cache
_KNOWN_WORDS = 100_000  # about 20 MB


class ScreenConfig(StageConfig):
    kind: Literal["screen"] = "screen"


def word_pieces(
    sentences: pa.Array, tokenizer: Tokenizer, known: dict[str, list[int]]
) -> tuple[np.ndarray, np.ndarray]:
    """All the sentences' piece ids, and the offsets that part them. Each word is tokenized once, into `known`."""
    split = pc.utf8_split_whitespace(pc.utf8_lower(sentences))
    words = pc.dictionary_encode(split.flatten())
    distinct = words.dictionary.to_pylist()
    new = [word for word in distinct if word not in known]
    encodings = tokenizer.encode_batch_fast([f" {word}" for word in new], add_special_tokens=False)
    known.update(zip(new, (encoding.ids or [0] for encoding in encodings), strict=True))
    ids = [known[word] for word in distinct]
    of_word = pa.ListArray.from_arrays(np.cumsum([0, *map(len, ids)]), np.fromiter(chain.from_iterable(ids), np.int32))
    pieces = of_word.take(words.indices)
    return pieces.values.to_numpy(), pieces.offsets.to_numpy()[split.offsets.to_numpy()]


class Screen:
    def __init__(self, folder: Path) -> None:
        check_files(folder)
        self.folder = folder
        config = ScreenConfig.read(folder)
        self.labels = config.labels
        self.thresholds = config.thresholds
        self.known: dict[str, list[int]] = {}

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
        width = weights["table"].shape[1]
        before, own, after = np.split(weights["convolution.weight"].T, 3)
        if len(self.known) > _KNOWN_WORDS:
            self.known = {}
        pieces, offsets = word_pieces(sentences, self.tokenizer, self.known)
        lengths = np.diff(offsets)
        pooled = np.empty((len(lengths), 2 * width), np.float32)
        for batch in token_batches(lengths, _BATCH_PIECES, padded=False):
            count = len(batch)  # rows run position by position, so a piece's neighbours are `count` rows away
            rows = weights["table"].take(pieces[offsets[batch] + np.arange(lengths[batch[0]])[:, None]].ravel(), axis=0)
            mixed = rows @ own
            mixed[count:] += rows[:-count] @ before
            mixed[:-count] += rows[count:] @ after
            pooled[batch, :width] = rows.reshape(-1, count, width).max(axis=0)
            pooled[batch, width:] = mixed.reshape(-1, count, width).max(axis=0) + weights["convolution.bias"]
        hidden = pooled.clip(0) @ weights["hidden.weight"].T + weights["hidden.bias"]
        return sigmoid(hidden.clip(0) @ weights["output.weight"].T + weights["output.bias"])
