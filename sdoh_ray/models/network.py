"""The encoder classifier of Landes et al., section 4.4.3, in PyTorch."""

import copy
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModel

from sdoh_ray.models.encoder import Batch, EncoderConfig, Head
from sdoh_ray.models.folder import WEIGHTS, damaged
from sdoh_ray.models.torch_setup import best_device, fast_dtype


class ConvolutionHead(nn.Module):
    """Two convolutions over the tokens, their maximum, and a linear output.

    Padding is zeroed before each convolution, and every real position starts a window, so the result
    does not depend on how much padding a batch adds.
    """

    def __init__(self, inputs: int, outputs: int, shape: Head) -> None:
        super().__init__()
        self.shape = shape
        self.convolutions = nn.ModuleList(
            nn.Conv1d(width, shape.channels, shape.kernel, shape.stride) for width in (inputs, shape.channels)
        )
        self.dropout = nn.Dropout(shape.dropout)
        self.output = nn.Linear(shape.channels, outputs)

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        shape = self.shape
        hidden = self.dropout(tokens).transpose(1, 2)
        keep = torch.ones_like(hidden[:, :1]) if mask is None else mask[:, None].to(hidden.dtype)
        hidden = hidden * keep
        for convolution in self.convolutions:
            hidden = convolution(functional.pad(hidden, (shape.padding, shape.kernel - 1 - shape.padding)))
            keep = keep[..., :: shape.stride]
            hidden = hidden.relu() * keep
            if shape.pooling > 1:
                hidden = functional.max_pool1d(functional.pad(hidden, (0, shape.pooling - 1)), shape.pooling)
                keep = keep[..., :: shape.pooling]
        return self.output(self.dropout(hidden.amax(dim=2)))


class Network(nn.Module):
    """The transformer's last layer, joined token by token to any features, under the head."""

    def __init__(self, config: EncoderConfig, pretrained: Path | None = None) -> None:
        super().__init__()
        if pretrained:
            self.transformer = AutoModel.from_pretrained(pretrained, dtype=torch.float32)
        else:
            self.transformer = AutoModel.from_config(AutoConfig.for_model(**config.transformer))
        if hasattr(self.transformer, "pooler"):
            self.transformer.pooler = None
        if config.lora_rank:
            from peft import LoraConfig, get_peft_model

            lora = LoraConfig(r=config.lora_rank, lora_alpha=2 * config.lora_rank, target_modules="all-linear")
            self.transformer = get_peft_model(self.transformer, lora)
        self.feature_width = config.feature_width
        width = self.transformer.config.hidden_size + self.feature_width
        self.head = ConvolutionHead(width, len(config.labels.outputs), config.head)

    def forward(self, ids: Tensor, mask: Tensor | None = None, features: Tensor | None = None) -> Tensor:
        tokens = self.transformer(input_ids=ids, attention_mask=mask).last_hidden_state
        if self.feature_width:
            tokens = torch.cat([tokens, features.to(tokens.dtype)], dim=2)  # type: ignore[union-attr]
        return self.head(tokens, mask)

    def run(self, batch: Batch) -> Tensor:
        device = self.head.output.weight.device
        return self(*(torch.from_numpy(array).to(device, non_blocking=True) for array in batch)).float()

    def merge_adapter(self) -> None:
        self.transformer = self.transformer.merge_and_unload()


def load_network(folder: Path) -> Network:
    """A saved network in fp32, with any adapter merged in."""
    config = EncoderConfig.read(folder)
    network = Network(config, config.base.fetch(folder) if config.base else None)
    weights = load_file(folder / WEIGHTS)
    if any(p.requires_grad and name not in weights for name, p in network.named_parameters()):
        raise damaged(folder / WEIGHTS, "belongs to another model")
    network.load_state_dict(weights, strict=False)
    if config.lora_rank:
        network.merge_adapter()
    return network.eval().requires_grad_(False)


class TorchRuntime:
    padded = True

    def __init__(self, network: Network) -> None:
        self.device = best_device()
        self.batch_tokens = 32_768 if self.device.type == "cuda" else 1024
        self.plain = network.to(self.device)

    @cached_property
    def fast(self) -> Network:
        return copy.deepcopy(self.plain).to(fast_dtype(self.device))

    def logits(self, batches: Iterable[Batch], precise: bool) -> list[np.ndarray]:
        network = self.plain if precise else self.fast
        with torch.inference_mode():
            queued = [network.run(batch) for batch in batches]  # a GPU runs ahead of the copies back
            return [logits.cpu().numpy() for logits in queued]
