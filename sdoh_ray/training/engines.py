"""Take optimizer steps and keep their state, in one process or with a copy of the model in each."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, distributed, nn
from transformers import PreTrainedModel, get_linear_schedule_with_warmup

from sdoh_ray.data.labelled import Example
from sdoh_ray.models.torch_setup import autocast, best_device
from sdoh_ray.training.learner import Learner
from sdoh_ray.training.settings import CommonSettings

MAX_GRADIENT_NORM = 1.0


def rank_and_workers() -> tuple[int, int]:
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


class Engine:
    def __init__(self, learner: Learner, settings: CommonSettings, steps: int) -> None:
        self.learner = learner
        self.device = best_device()
        self.trainable = {name: p for name, p in learner.named_parameters() if p.requires_grad}
        if self.device.type == "cpu":  # on rows this short, the fused kernel's backward pass is slower by half
            for module in learner.modules():
                if isinstance(module, PreTrainedModel):
                    module.set_attn_implementation("eager")
        self.model = self._place()
        groups: dict[float, list[nn.Parameter]] = {}
        for name, parameter in self.trainable.items():
            is_head = "head" in name.split(".")
            rate = (settings.head_learning_rate if is_head else None) or settings.learning_rate
            groups.setdefault(rate, []).append(parameter)
        self.optimizer = torch.optim.AdamW(
            [{"params": parameters, "lr": rate} for rate, parameters in groups.items()],
            weight_decay=settings.weight_decay,
            fused=True,
        )
        self.schedule = get_linear_schedule_with_warmup(self.optimizer, steps // 16, steps)

    def _place(self) -> nn.Module:
        self.learner.to(self.device)
        return nn.parallel.DistributedDataParallel(self.learner) if rank_and_workers()[1] > 1 else self.learner

    def forward(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor | None]:
        with autocast(self.device):
            return self.model(examples)

    def step(self, loss: Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self.trainable.values(), MAX_GRADIENT_NORM, foreach=True)
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()

    def weights(self) -> dict[str, Tensor]:
        """A copy of the trainable parameters. Every worker must call it; the first one's is whole."""
        return {name: p.detach().to("cpu", copy=True) for name, p in self.trainable.items()}

    def save(self, folder: Path) -> None:
        if rank_and_workers()[0] == 0:
            torch.save(
                (self.weights(), self.optimizer.state_dict(), self.schedule.state_dict()),
                folder / "engine.pt",
            )

    def load(self, folder: Path) -> None:
        weights, optimizer, schedule = torch.load(folder / "engine.pt", self.device, weights_only=True)
        self.learner.load_state_dict(weights, strict=False)
        self.optimizer.load_state_dict(optimizer)
        self.schedule.load_state_dict(schedule)
