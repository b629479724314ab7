"""How much memory an LLM takes, from its config alone."""

import json
from dataclasses import dataclass
from pathlib import Path

from sdoh_ray.errors import UserError

GIB = 2**30
USUAL_GPU = 80 * 10**9  # assumed while an autoscaler has no GPU node up to ask


@dataclass(frozen=True)
class Shape:
    """The sizes of a model of Llama's architecture."""

    layers: int
    hidden: int
    intermediate: int
    key_value: int  # the width of a token's keys
    vocabulary: int
    tied: bool

    @classmethod
    def read(cls, folder: Path) -> "Shape":
        try:
            config = json.loads((folder / "config.json").read_bytes())
            hidden = config["hidden_size"]
            return cls(
                config["num_hidden_layers"],
                hidden,
                config["intermediate_size"],
                hidden // config["num_attention_heads"] * config["num_key_value_heads"],
                config["vocab_size"],
                config.get("tie_word_embeddings", False),
            )
        except (OSError, ValueError, KeyError):
            raise UserError(f"{folder} is not a model of Llama's architecture. Set base to one that is.") from None

    @property
    def layer_parameters(self) -> int:
        return self.hidden * (2 * self.hidden + 2 * self.key_value + 3 * self.intermediate + 2)

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters + self.hidden * (1 + self.vocabulary * (1 if self.tied else 2))

    def adapter_parameters(self, rank: int) -> int:
        return self.layers * rank * (9 * self.hidden + 2 * self.key_value + 3 * self.intermediate)

    def gpus_to_serve(self, gpu_bytes: int | None) -> int:
        """The fewest GPUs, a power of two, that hold the bf16 weights with room for a cache of keys and values."""
        gpus = 1
        while 2 * self.parameters / gpus + 3 * GIB > 0.88 * (gpu_bytes or USUAL_GPU) and gpus < 64:
            gpus *= 2
        return gpus
