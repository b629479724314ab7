"""Run an LLM with Transformers."""

import copy
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from sdoh_ray.models.devices import pad, token_batches
from sdoh_ray.models.torch_setup import best_device, fast_dtype


class TransformersEngine:
    def __init__(self, base: Path, adapter: Path | None, prompt: list[int], precise: bool) -> None:
        device = best_device()
        dtype = torch.float32 if precise else fast_dtype(device)
        model = AutoModelForCausalLM.from_pretrained(
            base, dtype=dtype, device_map="auto" if device.type == "cuda" else None
        )
        if adapter:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
        self.use(model, prompt)

    @torch.inference_mode()
    def use(self, model: PreTrainedModel, prompt: list[int]) -> None:
        """Take a model, and run the shared prompt through it once."""
        self.model = model.eval()
        self.on_gpu = model.device.type == "cuda"
        self.shared = len(prompt) if len(prompt) > 8 else 0
        if self.shared:
            self.cache = model.model(torch.tensor([prompt], device=model.device), use_cache=True).past_key_values

    @torch.inference_mode()
    def last_states(self, rows: list[list[int]]) -> np.ndarray:
        batches, states = zip(*self._states(rows), strict=True)
        return torch.cat(states).float().cpu().numpy()[np.argsort(np.concatenate(batches))]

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

    def _states(self, rows: list[list[int]]) -> Iterator[tuple[np.ndarray, Tensor]]:
        # Attention is causal, so padding on the right needs no mask.
        lengths = np.array([len(row) - self.shared for row in rows])
        for batch in token_batches(lengths, 8192 if self.on_gpu else 512, padded=self.on_gpu):
            ids, _ = pad([rows[i][self.shared :] for i in batch])
            cache = None
            if self.shared:
                cache = copy.deepcopy(self.cache)
                cache.batch_repeat_interleave(len(batch))
            ids = torch.from_numpy(ids).to(self.model.device)
            states = self.model.model(ids, past_key_values=cache, use_cache=cache is not None).last_hidden_state
            yield batch, states[np.arange(len(batch)), lengths[batch] - 1]
