"""What the training loop needs of a model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from sdoh_ray.data.labelled import Example, targets
from sdoh_ray.labels import LabelSet


class Learner(nn.Module):
    """A model in training."""

    title: str
    output_layer: str | None = None  # the name of the layer that gives its logits

    def forward(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor | None]:
        """A loss per example, and its logits if the model has any."""
        raise NotImplementedError

    def save(self, folder: Path, weights: dict[str, Tensor], thresholds: list[float]) -> None:
        """Write a model folder, with `weights` in place of the trainable parameters."""
        raise NotImplementedError


def highest(logits: Tensor, firsts: np.ndarray) -> Tensor:
    """Each sentence's highest logits over its windows."""
    if len(logits) == len(firsts):
        return logits
    return torch.stack([own.amax(dim=0) for own in logits.tensor_split(firsts[1:].tolist())])


def tag_loss(logits: Tensor, examples: Sequence[Example], labels: LabelSet) -> Tensor:
    """Binary cross-entropy over the outputs that each example says something about."""
    wanted = torch.from_numpy(targets(examples, labels)).to(logits.device)
    losses = binary_cross_entropy_with_logits(logits.float(), wanted.nan_to_num(), reduction="none")
    return (losses * ~wanted.isnan()).sum(dim=1)
