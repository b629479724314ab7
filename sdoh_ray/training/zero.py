"""DeepSpeed ZeRO-3: every worker holds one slice of each weight."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, distributed, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from sdoh_ray.data.labelled import Example
from sdoh_ray.errors import UserError
from sdoh_ray.models.torch_setup import best_device, fast_dtype
from sdoh_ray.training.engines import MAX_GRADIENT_NORM, Engine
from sdoh_ray.training.learner import Learner
from sdoh_ray.training.settings import CommonSettings

os.environ.setdefault("DS_ACCELERATOR", best_device().type)

import deepspeed

if best_device().type == "cpu":  # or each new node would first compile this, which only inference uses
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def _config() -> dict[str, Any]:
    bucket = 50_000_000 if best_device().type == "cuda" else 1_000_000
    return {
        "train_micro_batch_size_per_gpu": 1,  # a formality: the loop makes the batches
        "gradient_clipping": MAX_GRADIENT_NORM,
        "bf16": {"enabled": fast_dtype(best_device()) == torch.bfloat16},
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": bucket,
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_live_parameters": 10 * bucket,
            "stage3_max_reuse_distance": 10 * bucket,
        },
    }


def load_sharded(base: Path) -> nn.Module:
    """Build the model already sliced, then fill it a tensor at a time: no worker ever holds more than that."""
    deepspeed.init_distributed(distributed.get_backend())
    with deepspeed.zero.Init(config_dict_or_path=_config()), no_init_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base), dtype=fast_dtype(best_device()))
    model.tie_weights()
    files: dict[str, Path] = {}
    for path in base.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            files |= dict.fromkeys(file.keys(), path)
    for name, parameter in model.named_parameters():
        if name not in files:
            raise UserError(f"{base} lacks the weight {name}. Download the base model again.")
        with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
            if distributed.get_rank() == 0:
                with safe_open(files[name], "pt") as file:
                    parameter.data.copy_(file.get_tensor(name))
    return model


class ZeroEngine(Engine):
    def __init__(self, learner: Learner, settings: CommonSettings, steps: int) -> None:
        super().__init__(learner, settings, steps)
        self.model, *_ = deepspeed.initialize(
            model=learner, optimizer=self.optimizer, lr_scheduler=self.schedule, config=_config()
        )

    def _place(self) -> nn.Module:
        for parameter in self.trainable.values():  # DeepSpeed keeps an fp32 copy, but moves only what it built
            parameter.data = parameter.data.to(self.device, fast_dtype(self.device))
        return self.learner

    def forward(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor | None]:
        return self.model(examples)

    def step(self, loss: Tensor) -> None:
        self.model.backward(loss)
        self.model.step()

    def weights(self) -> dict[str, Tensor]:
        weights = {}
        for name, parameter in self.trainable.items():
            with deepspeed.zero.GatheredParameters(parameter):
                if distributed.get_rank() == 0:
                    weights[name] = parameter.detach().to("cpu", copy=True)
        return weights

    def save(self, folder: Path) -> None:
        self.model.save_checkpoint(folder, "zero", save_latest=False, exclude_frozen_parameters=True)

    def load(self, folder: Path) -> None:
        self.model.load_checkpoint(folder, "zero", load_module_strict=False)
