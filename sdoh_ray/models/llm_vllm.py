"""Run an LLM with vLLM. Adapters stay unmerged, so no second copy of a 70B model is ever written."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from sdoh_ray.errors import UserError
from sdoh_ray.models.devices import has_gpu
from sdoh_ray.models.llm_size import Shape

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM has kernels for

_ENVIRONMENT = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    # Its workers share one node. Left alone, it finds its address by a socket aimed at a public server.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


class VllmEngine:
    def __init__(self, base: Path, adapter: Path | None, pooling: bool, longest: int) -> None:
        os.environ.update(_ENVIRONMENT | dict(os.environ))
        import torch
        from vllm import LLM
        from vllm.config import PoolerConfig
        from vllm.lora.request import LoRARequest

        options: dict[str, Any] = {"enforce_eager": True}
        if has_gpu():
            gpus = Shape.read(base).gpus_to_serve(torch.cuda.get_device_properties(0).total_memory)
            if gpus > torch.cuda.device_count():
                raise UserError(f"This model needs {gpus} GPUs of this kind in one node. Use larger or more GPUs.")
            options = {
                "tensor_parallel_size": gpus,
                "distributed_executor_backend": "mp" if gpus > 1 else None,
            }
        if pooling:  # vLLM gives the last token's state, and the stage applies its own head
            pooler = PoolerConfig(seq_pooling_type="LAST", use_activation=False)
            options |= {"runner": "pooling", "convert": "embed", "pooler_config": pooler}
        self.request: dict[str, Any] = {"use_tqdm": False}
        if adapter:
            rank = json.loads((adapter / "adapter_config.json").read_bytes())["r"]
            options |= {"enable_lora": True, "max_lora_rank": next(r for r in _RANKS if r >= rank)}
            self.request["lora_request"] = LoRARequest("sdoh", 1, str(adapter))
        self.llm = LLM(
            str(base),
            dtype="bfloat16",
            max_model_len=longest,
            enable_prefix_caching=True,
            use_tqdm_on_load=False,
            **options,
        )

    def last_states(self, rows: list[list[int]]) -> np.ndarray:
        outputs = self.llm.encode(_prompts(rows), pooling_task="embed", **self.request)
        return np.stack([output.outputs.data.float().numpy() for output in outputs])

    def choose(self, rows: list[list[int]], allowed: list[list[int]]) -> list[int]:
        options = [{"max_tokens": 1, "allowed_token_ids": some} for some in allowed]
        return [tokens[0] for tokens in self._greedy(rows, options)]

    def generate(self, rows: list[list[int]], tokens: int) -> list[list[int]]:
        return self._greedy(rows, [{"max_tokens": tokens}] * len(rows))

    def _greedy(self, rows: list[list[int]], options: list[dict[str, Any]]) -> list[list[int]]:
        from vllm import SamplingParams

        sampling = [SamplingParams(temperature=0, detokenize=False, **own) for own in options]
        return [list(done.outputs[0].token_ids) for done in self.llm.generate(_prompts(rows), sampling, **self.request)]


def _prompts(rows: list[list[int]]) -> list[dict[str, list[int]]]:
    return [{"prompt_token_ids": row} for row in rows]
