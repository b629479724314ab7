"""Run an LLM with Transformers."""

import copy
from collections.abc import Iterable
from itertools import accumulate, chain, pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from sdoh_ray.errors import UserError
from sdoh_ray.models.devices import packed_batches, pad, token_batches
from sdoh_ray.models.torch_setup import best_device, fast_dtype


def load_base(base: Path, dtype: torch.dtype, device_map: torch.device | str | None) -> PreTrainedModel:
    model, loading = AutoModelForCausalLM.from_pretrained(
        base, dtype=dtype, device_map=device_map, output_loading_info=True
    )
    if missing := loading["missing_keys"]:  # Transformers has filled them at random
        raise UserError(f"{base} lacks the weight {min(missing)}. Download the base model again.")
    return model


class TransformersEngine:
    def __init__(self, base: Path, adapter: Path | None, prompt: list[int], precise: bool) -> None:
        device = best_device()
        dtype = torch.float32 if precise else fast_dtype(device)
        model = load_base(base, dtype, "auto" if device.type == "cuda" else None)
        if adapter:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
        self.use(model, prompt)

    @torch.inference_mode()
    def use(self, model: PreTrainedModel, prompt: list[int]) -> None:
        """Take a model, and run the shared prompt through it once."""
        self.model = model.eval()
        self.packed = model.device.type == "cuda"
        self.shared = len(prompt) if len(prompt) > 8 else 0
        if self.shared:
            self.cache = model.model(torch.tensor([prompt], device=model.device), use_cache=True).past_key_values

    @torch.inference_mode()
    def last_states(self, rows: list[list[int]]) -> np.ndarray:
        own = [row[self.shared :] for row in rows]
        batches = list(self._batches(list(map(len, own))))
        states = [self._last_states([[own[i] for i in line] for line in lines]) for lines in batches]
        order = np.argsort([i for lines in batches for line in lines for i in line])
        return torch.cat(states)[order].float().cpu().numpy()

    @torch.inference_mode()
    def choose(self, rows: list[list[int]], allowed: list[list[int]]) -> list[int]:
        tokens = sorted({token for some in allowed for token in some})
        logits = self.last_states(rows) @ self.model.lm_head.weight[tokens].float().cpu().numpy().T
        column = {token: i for i, token in enumerate(tokens)}
        return [max(some, key=lambda token: row[column[token]]) for row, some in zip(logits, allowed, strict=True)]

    @torch.inference_mode()
    def generate(self, rows: list[list[int]], tokens: int) -> list[list[int]]:
        replies: list[list[int]] = [[] for _ in rows]
        for batch in token_batches(list(map(len, rows)), 8192, padded=False):
            ids = torch.tensor([rows[i] for i in batch], device=self.model.device)
            done = self.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False)
            for i, reply in zip(batch, done[:, ids.shape[1] :].tolist(), strict=True):
                replies[i] = reply
        return replies

    def _batches(self, lengths: list[int]) -> Iterable[list[list[int]]]:
        """A pass over a GPU has a high fixed cost, so there rows of all lengths share lines, and so one pass."""
        if self.packed:
            return packed_batches(lengths, 8192, self.shared)
        return (batch[:, None].tolist() for batch in token_batches(lengths, 512, padded=False))

    def _last_states(self, lines: list[list[list[int]]]) -> Tensor:
        """The state at the end of each row. A row attends to the shared prompt and to itself alone."""
        ids, _ = pad([list(chain.from_iterable(line)) for line in lines])
        starts = np.zeros_like(ids)  # where each token's row begins in its line
        ends = []
        for number, line in enumerate(lines):
            for start, end in pairwise(accumulate(map(len, line), initial=0)):
                starts[number, start:] = start
                ends.append(number * ids.shape[1] + end - 1)

        device = self.model.device
        tokens, firsts, lasts = (torch.as_tensor(a).to(device, non_blocking=True) for a in (ids, starts, ends))
        keys = torch.arange(-self.shared, ids.shape[1], device=device)
        places = keys[self.shared :]
        hidden = (keys > places[:, None]) | ((keys >= 0) & (keys < firsts[:, None, :, None]))
        cache = None
        if self.shared:
            cache = copy.deepcopy(self.cache)
            cache.batch_repeat_interleave(len(lines))
        states = self.model.model(
            tokens,
            attention_mask=torch.zeros_like(hidden, dtype=self.model.dtype).masked_fill_(hidden, -torch.inf),
            position_ids=self.shared + places - firsts,
            past_key_values=cache,
            use_cache=cache is not None,
        ).last_hidden_state
        return states.flatten(0, 1)[lasts.to(states.device)]  # the last layer may be on another GPU
