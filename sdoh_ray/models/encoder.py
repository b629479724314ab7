"""The encoder stage: sentences to windows of tokens, through a runtime, to scores."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field
from tokenizers import Tokenizer

from sdoh_ray.models.devices import has_gpu, pad, token_batches
from sdoh_ray.models.folder import TOKENIZER, StageConfig, check_files
from sdoh_ray.models.hub import Pretrained
from sdoh_ray.models.windows import best_window, logit, sigmoid, windowed, windows_of

# A logit this close to a decision is computed again in fp32, so that int8 and bf16 decide as fp32 does.
RECHECK_WITHIN = 2.0


class Head(BaseModel, extra="forbid"):
    """The two convolutions."""

    channels: int = Field(default=128, gt=0)
    kernel: int = Field(default=3, gt=0)
    stride: int = Field(default=1, gt=0)
    padding: int = Field(default=1, ge=0)
    pooling: int = Field(default=1, gt=0)
    dropout: float = Field(default=0.1, ge=0, lt=1)


class FeatureConfig(BaseModel, extra="forbid"):
    """One per-token feature: what computes it, and the columns that it fills."""

    name: str
    resources: list[str]
    digests: list[str] = []  # of each resource's content
    python: str | None = None  # another interpreter, in which its pipeline runs
    values: list[str]  # one column each; none for an embedding
    width: int


class EncoderConfig(StageConfig):
    kind: Literal["encoder"] = "encoder"
    transformer: dict[str, Any]  # its Transformers config
    base: Pretrained | None = None  # set where the folder holds only an adapter and the head
    lora_rank: int = 0
    head: Head
    window: int
    features: list[FeatureConfig] = Field(default_factory=list)

    @property
    def feature_width(self) -> int:
        return sum(feature.width for feature in self.features)


class FeatureSpan(NamedTuple):
    """Values for the tokens that overlap `start:end`, written from `column` on."""

    start: int
    end: int
    column: int
    values: np.ndarray


Annotate = Callable[[Sequence[str]], list[list[FeatureSpan]]]


@runtime_checkable
class FeatureSource(Protocol):
    """An `Annotate` that computes features from resources, and so has them to fetch and to bundle."""

    def __call__(self, sentences: Sequence[str]) -> list[list[FeatureSpan]]: ...

    def prepare(self) -> None: ...

    def bundle(self, stage: Path) -> None: ...


class Batch(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray
    features: np.ndarray  # [windows, tokens, feature_width]


class Runtime(Protocol):
    batch_tokens: int
    padded: bool

    def logits(self, batches: Iterable[Batch], precise: bool) -> list[np.ndarray]: ...


class Inputs:
    """Sentences as the network takes them: windows of token ids, with any features aligned to them."""

    def __init__(
        self, sentences: Sequence[str], tokenizer: Tokenizer, config: EncoderConfig, annotate: Annotate | None
    ) -> None:
        self.config = config
        self.spans = annotate(sentences) if annotate else None
        encode = tokenizer.encode_batch if annotate else tokenizer.encode_batch_fast  # which skips offsets
        self.encodings, self.firsts = windows_of(encode(list(sentences)))
        self.owners = np.repeat(np.arange(len(sentences)), np.diff(self.firsts, append=len(self.encodings)))
        self.lengths = np.array([len(encoding) for encoding in self.encodings])

    def batch(self, windows: np.ndarray) -> Batch:
        ids, mask = pad([self.encodings[i].ids for i in windows], self.config.transformer["pad_token_id"])
        features = np.zeros((*ids.shape, self.config.feature_width), np.float32)
        if self.spans is not None:
            for row, window in enumerate(windows):
                starts, ends = np.array(self.encodings[window].offsets).T
                for start, end, column, values in self.spans[self.owners[window]]:
                    tokens = np.flatnonzero((starts < end) & (ends > start))
                    features[row, tokens, column : column + len(values)] = values
        return Batch(ids, mask, features)


class Encoder:
    """A transformer under two convolutions. It runs in int8 on CPUs and bf16 on GPUs, or plainly in fp32."""

    def __init__(
        self, folder: Path, annotate: Annotate | None = None, precise: bool = False, is_gate: bool = False
    ) -> None:
        check_files(folder)
        self.folder = folder
        self.config = EncoderConfig.read(folder)
        self.labels = self.config.labels
        self.thresholds = self.config.thresholds
        self.annotate = annotate
        self.precise = precise
        self.rechecks = not (precise or is_gate)  # a gate's threshold lies where few findings do

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return windowed(Tokenizer.from_file(str(self.folder / TOKENIZER)), self.config.window)

    @cached_property
    def runtime(self) -> Runtime:
        if self.precise or has_gpu():
            from sdoh_ray.models.network import TorchRuntime, load_network

            return TorchRuntime(load_network(self.folder))
        from sdoh_ray.models.onnx_runtime import OnnxRuntime

        return OnnxRuntime(self.folder)

    def prepare(self) -> None:
        if isinstance(self.annotate, FeatureSource):
            self.annotate.prepare()
        if self.config.base and (self.precise or has_gpu()):
            self.config.base.fetch(self.folder)
        elif not (self.precise or has_gpu()):
            from sdoh_ray.models.onnx_runtime import exported

            exported(self.folder)

    def scores(self, sentences: pa.Array) -> np.ndarray:
        inputs = Inputs(sentences.to_pylist(), self.tokenizer, self.config, self.annotate)
        logits = np.empty((len(inputs.lengths), len(self.labels.outputs)), np.float32)
        self._fill(logits, inputs, np.arange(len(logits)), self.precise)
        if self.rechecks:
            self._fill(logits, inputs, np.flatnonzero(self._is_close(logits)), precise=True)
        return sigmoid(best_window(logits, inputs.firsts, self.config))

    def _fill(self, logits: np.ndarray, inputs: Inputs, chosen: np.ndarray, precise: bool) -> None:
        runtime = self.runtime
        groups = [chosen[i] for i in token_batches(inputs.lengths[chosen], runtime.batch_tokens, runtime.padded)]
        for start in range(0, len(groups), 64):  # bounds the memory that dense features take
            some = groups[start : start + 64]
            logits[np.concatenate(some)] = np.concatenate(runtime.logits(map(inputs.batch, some), precise))

    def _is_close(self, logits: np.ndarray) -> np.ndarray:
        close = np.zeros(len(logits), bool)
        for column, (category, threshold) in enumerate(zip(self.labels.categories, self.thresholds, strict=True)):
            above = logits[:, column] - logit(threshold)
            close |= np.abs(above) < RECHECK_WITHIN
            if len(attributes := self.labels.attribute_columns(category)) > 1:
                second, first = np.sort(logits[:, attributes], axis=1)[:, -2:].T
                tied = (first < RECHECK_WITHIN) & (first - second < RECHECK_WITHIN)
                close |= (above > 0) & (tied | (np.abs(second) < RECHECK_WITHIN))
        return close
