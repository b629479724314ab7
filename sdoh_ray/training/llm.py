"""An LLM in training: a LoRA adapter that learns with a multilabel head, or to write the tags."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from sdoh_ray.data.labelled import Example
from sdoh_ray.labels import LabelSet
from sdoh_ray.models.devices import pad
from sdoh_ray.models.folder import TOKENIZER, WEIGHTS
from sdoh_ray.models.llm import ADAPTER, Prompts
from sdoh_ray.models.llm_transformers import load_base
from sdoh_ray.models.torch_setup import best_device, fast_dtype
from sdoh_ray.training.engines import Engine, rank_and_workers
from sdoh_ray.training.job import Job
from sdoh_ray.training.learner import Learner, highest, tag_loss
from sdoh_ray.training.prompted import llm_config
from sdoh_ray.training.settings import LlmSettings


def llm_engine(job: Job, settings: LlmSettings, steps: int) -> Engine:
    if settings.is_sharded(rank_and_workers()[1]):
        from sdoh_ray.training.zero import ZeroEngine, load_sharded

        return ZeroEngine(LlmLearner(job, settings, load_sharded), settings, steps)
    return Engine(LlmLearner(job, settings, _load_whole), settings, steps)


def _load_whole(base: Path) -> nn.Module:
    return load_base(base, fast_dtype(best_device()), best_device())


class LlmLearner(Learner):
    def __init__(self, job: Job, settings: LlmSettings, load: Callable[[Path], nn.Module]) -> None:
        super().__init__()
        assert job.base
        self.has_head = settings.method == "head"
        self.title = "LLM with a multilabel head" if self.has_head else "Generative LLM"
        labels = job.labels if self.has_head else _always_given(job)
        self.config, self.tokenizer = llm_config(settings, labels, job.base)
        self.prompts = Prompts(self.tokenizer, self.config)
        self._adapt(load(self.config.base_folder()), settings)

    def _adapt(self, model: nn.Module, settings: LlmSettings) -> None:
        if settings.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": True})  # the kind that ZeRO-3 supports
            model.enable_input_require_grads()
        rank = settings.lora_rank
        self.lora = LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=2 * rank,
            lora_dropout=settings.lora_dropout,
            target_modules=[f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")],
        )
        self.peft = get_peft_model(model, self.lora)
        if self.has_head:
            self.head = nn.Linear(model.config.hidden_size, len(self.config.labels.outputs))
            self.output_layer = "head"
            nn.init.zeros_(self.head.weight)
            nn.init.constant_(self.head.bias, -2)

    def forward(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor | None]:
        if self.has_head:
            rows, firsts = self.prompts.rows([example.text for example in examples])
            states = self._states(rows)[np.arange(len(rows)), np.array(list(map(len, rows))) - 1]
            logits = highest(self.head(states), firsts)
            return tag_loss(logits, examples, self.config.labels), logits

        # An answer is about its whole sentence, so a long one is given whole.
        prompts = self.prompts.whole([example.text for example in examples])
        answers = [self.prompts.answers.encode(self._tags(example)) for example in examples]
        states = self._states([prompt + answer[:-1] for prompt, answer in zip(prompts, answers, strict=True)])
        owners = np.repeat(np.arange(len(answers)), list(map(len, answers)))
        places = np.concatenate([len(p) - 1 + np.arange(len(a)) for p, a in zip(prompts, answers, strict=True)])
        logits = self.peft.get_base_model().lm_head(states[owners, places]).float()
        losses = cross_entropy(logits, torch.tensor(np.concatenate(answers), device=logits.device), reduction="none")
        return losses.new_zeros(len(answers)).index_add(0, torch.tensor(owners, device=losses.device), losses), None

    def _states(self, rows: list[list[int]]) -> Tensor:
        ids = torch.from_numpy(pad(rows)[0]).to(best_device())  # causal attention never sees the padding
        return self.peft.get_base_model().model(input_ids=ids, use_cache=False).last_hidden_state

    def _tags(self, example: Example) -> set[str]:
        return {
            *example.tags,
            *(name.rpartition("_")[0] for name in example.tags if name not in self.prompts.tags),
        }

    def save(self, folder: Path, weights: dict[str, Tensor], thresholds: list[float]) -> None:
        def part(prefix: str) -> dict[str, Tensor]:
            return {
                name.removeprefix(prefix).replace(".default.", "."): tensor.float().contiguous()
                for name, tensor in weights.items()
                if name.startswith(prefix)
            }

        self.lora.base_model_name_or_path = self.config.base.name
        self.lora.save_pretrained(folder / ADAPTER)
        save_file(part("peft."), folder / ADAPTER / "adapter_model.safetensors")
        if self.has_head:
            save_file(part("head."), folder / WEIGHTS)
        self.tokenizer.save(str(folder / TOKENIZER), pretty=False)
        self.config.model_copy(update={"thresholds": thresholds}).write(folder)


def _always_given(job: Job) -> LabelSet:
    """A written answer cannot leave an attribute open, so they are taught only if every row has them."""
    tags = {job.labels.tags[name] for example in job.split.train for name in example.tags}
    if any(not tag.attribute and job.labels.attribute_columns(tag.category) for tag in tags):
        return job.labels.seen_in(())
    return job.labels
