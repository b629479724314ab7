"""The LLM stage: a prompt around each sentence, and a head or a generated list of tags for its scores."""

import json
import shutil
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import pyarrow as pa
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from sdoh_ray.models import llm_vllm
from sdoh_ray.models.answers import Answers, parse_reply
from sdoh_ray.models.folder import TOKENIZER, WEIGHTS, StageConfig, check_files
from sdoh_ray.models.hub import Pretrained
from sdoh_ray.models.llm_size import Shape
from sdoh_ray.models.windows import best_window, sigmoid, windowed, windows_of
from sdoh_ray.storage import cached

ADAPTER = "adapter"  # a PEFT folder
REPLY_TOKENS = 64
_LONGEST = 1_000_000


class LlmConfig(StageConfig):
    kind: Literal["llm"] = "llm"
    method: Literal["head", "generative", "few-shot", "adapter"]
    base: Pretrained
    layers: int | None = None
    before: str  # the prompt on each side of the sentence
    after: str
    end_token: int
    constrained: bool = True
    window: int

    def base_folder(self, stage: Path | None = None) -> Path:
        folder = self.base.fetch(stage)
        if not self.layers:
            return folder
        name = f"bases/{Path(self.base.name).name}-{self.base.revision}-{self.layers}"
        return cached(name, partial(_keep_layers, folder, self.layers))


def _keep_layers(base: Path, layers: int, folder: Path) -> None:
    from safetensors.torch import load_file, save_file

    config = json.loads((base / "config.json").read_bytes())
    dropped = tuple(f"model.layers.{layer}." for layer in range(layers, config["num_hidden_layers"]))
    shards = map(load_file, base.glob("model*.safetensors"))
    kept = {name: tensor for shard in shards for name, tensor in shard.items() if not name.startswith(dropped)}
    save_file(kept, folder / WEIGHTS, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    for path in base.glob("tokenizer*"):
        shutil.copyfile(path, folder / path.name)


class Prompts:
    """Sentences as rows of tokens. A note's text is tokenized apart, so it can never be a control token."""

    def __init__(self, tokenizer: Tokenizer, config: LlmConfig) -> None:
        before = config.before.rstrip(" ")
        self.space = config.before[len(before) :]  # it belongs to the sentence's first token
        self.before, self.after = (
            tokenizer.encode(part, add_special_tokens=False).ids for part in (before, config.after)
        )
        self.tokenizer = windowed(Tokenizer.from_str(tokenizer.to_str()), config.window)
        self.plain = windowed(Tokenizer.from_str(tokenizer.to_str()), _LONGEST)
        labels = config.labels
        self.tags = [tag.name for tag in labels.outputs if tag.attribute or not labels.attribute_columns(tag.category)]
        self.answers = Answers(tokenizer, self.tags, config.end_token)

    def rows(self, sentences: list[str]) -> tuple[list[list[int]], np.ndarray]:
        """A row per window, and each sentence's first row."""
        spaced = [self.space + sentence for sentence in sentences]
        windows, firsts = windows_of(self.tokenizer.encode_batch_fast(spaced, add_special_tokens=False))
        return [self.before + window.ids + self.after for window in windows], firsts

    def whole(self, sentences: list[str]) -> list[list[int]]:
        """A row per sentence, however long."""
        texts = self.plain.encode_batch_fast(
            [self.space + sentence for sentence in sentences], add_special_tokens=False
        )
        return [self.before + text.ids + self.after for text in texts]


class Engine(Protocol):
    """Runs a base model with its adapter. Every row begins with the prompt that the engine was given."""

    def last_states(self, rows: list[list[int]]) -> np.ndarray: ...

    def choose(self, rows: list[list[int]], allowed: list[list[int]]) -> list[int]:
        """For each row, the likeliest next token among those allowed."""

    def generate(self, rows: list[list[int]], tokens: int) -> list[list[int]]: ...


class Llm:
    """It runs under vLLM where that can run, and else, or when `precise`, under Transformers."""

    def __init__(self, folder: Path, precise: bool = False) -> None:
        self.folder = folder
        self.config = config = LlmConfig.read(folder)
        self.adapter = None if config.method == "few-shot" else folder / ADAPTER
        check_files(
            folder,
            [WEIGHTS] * (config.method == "head") + [f"{ADAPTER}/adapter_model.safetensors"] * bool(self.adapter),
        )
        self.labels = config.labels
        self.thresholds = config.thresholds
        self.precise = precise

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts(Tokenizer.from_file(str(self.folder / TOKENIZER)), self.config)

    @cached_property
    def engine(self) -> Engine:
        base = self.config.base_folder(self.folder)
        if not self.precise and llm_vllm.runs_here():
            longest = len(self.prompts.before + self.prompts.after) + self.config.window + 4 * REPLY_TOKENS
            return llm_vllm.VllmEngine(base, self.adapter, self.config.method == "head", longest)
        from sdoh_ray.models.llm_transformers import TransformersEngine

        return TransformersEngine(base, self.adapter, self.prompts.before, self.precise)

    @cached_property
    def head(self) -> dict[str, np.ndarray]:
        return load_file(self.folder / WEIGHTS)

    def prepare(self) -> None:
        """Checks access to the base. Its weights are fetched only where it runs, which may not be here."""
        self.config.base.fetch(self.folder, weights=False)

    def gpus_needed(self, gpu_bytes: int | None) -> int:
        return Shape.read(self.config.base.fetch(self.folder, weights=False)).gpus_to_serve(gpu_bytes)

    def scores(self, sentences: pa.Array) -> np.ndarray:
        rows, firsts = self.prompts.rows(sentences.to_pylist())
        if self.config.method == "head":
            logits = self.engine.last_states(rows) @ self.head["weight"].T + self.head["bias"]
        else:
            logits = np.stack([self._certain(tags) for tags in self._answers(rows)])
        return sigmoid(best_window(logits, firsts, self.config))

    def _answers(self, rows: list[list[int]]) -> list[list[str]] | list[list[str] | None]:
        if self.config.constrained:
            return self.prompts.answers.decode(rows, self.engine.choose)
        replies = self.prompts.tokenizer.decode_batch(
            self.engine.generate(rows, REPLY_TOKENS), skip_special_tokens=False
        )
        return [parse_reply(reply, self.prompts.tags) for reply in replies]

    def _certain(self, tags: list[str] | None) -> np.ndarray:
        if tags is None:
            return np.full(len(self.labels.outputs), np.nan, np.float32)
        named = {name for tag in tags for name in (tag, self.labels.tags[tag].category)}
        return np.array([np.inf if name in named else -np.inf for name in self.labels.tags], np.float32)
