"""Run an LLM with vLLM. Adapters stay unmerged, so no second copy of a 70B model is ever written."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from sdoh_ray.errors import UserError, first_line
from sdoh_ray.models.devices import has_gpu
from sdoh_ray.models.llm_size import Shape

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM has kernels for

_ENVIRONMENT = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    # Its workers share one node. Left alone, it finds its address by a socket aimed at a public server.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # Once CUDA is in use, its engine's own process would be spawned, which runs the user's script over again.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def runs_here() -> bool:
    """Whether vLLM is installed, in a build for this machine: the usual one needs a GPU."""
    if not find_spec("vllm"):
        return False
    os.environ.update(_ENVIRONMENT | dict(os.environ))
    from vllm.platforms import current_platform

    return current_platform.is_cpu() or (current_platform.is_cuda_alike() and has_gpu())


class VllmEngine:
    def __init__(self, base: Path, adapter: Path | None, pooling: bool, longest: int) -> None:
        from vllm import LLM
        from vllm.config import PoolerConfig
        from vllm.lora.request import LoRARequest
        from vllm.platforms import current_platform

        options = {"enforce_eager": True} if current_platform.is_cpu() else _gpu_options(Shape.read(base))
        if pooling:  # vLLM gives the last token's state, and the stage applies its own head
            pooler = PoolerConfig(seq_pooling_type="LAST", use_activation=False)
            options |= {"runner": "pooling", "convert": "embed", "pooler_config": pooler}
        self.request: dict[str, Any] = {"use_tqdm": False}
        if adapter:
            options |= {"enable_lora": True, "max_lora_rank": _rank(adapter)}
            self.request["lora_request"] = LoRARequest("sdoh", 1, str(adapter))
        self.llm = LLM(
            str(base),
            dtype=current_platform.supported_dtypes[0],  # bf16, or fp16 on a GPU that lacks it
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


def _gpu_options(shape: Shape) -> dict[str, Any]:
    import torch

    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    gpus = shape.gpus_to_serve(total)
    if gpus > torch.cuda.device_count():
        raise UserError(f"This model needs {gpus} GPUs of this kind in one node. Use larger or more GPUs.")
    return {
        "tensor_parallel_size": gpus,
        "distributed_executor_backend": "mp" if gpus > 1 else None,
        "gpu_memory_utilization": 0.92 * free / total,  # vLLM will not start if a gate holds part of its share
        # It doubles and quadruples these on an H100, which takes memory that `gpus_to_serve` does not leave.
        "max_num_batched_tokens": 8192,
        "max_num_seqs": 256,
    }


def _rank(adapter: Path) -> int:
    """The kernels' rank for an adapter. Stops at one that vLLM would refuse only under the first sentence."""
    from vllm.config import LoRAConfig
    from vllm.lora.peft_helper import PEFTHelper

    try:
        lora = PEFTHelper.from_local_dir(str(adapter), None)
        lora.validate_legal(LoRAConfig(max_lora_rank=_RANKS[-1]))
    except ValueError as error:
        raise UserError(f"vLLM cannot run {adapter} ({first_line(error)}). Run it where vLLM is absent.") from None
    return next(rank for rank in _RANKS if rank >= max([lora.r, *lora.rank_pattern.values()]))


def _prompts(rows: list[list[int]]) -> list[dict[str, list[int]]]:
    return [{"prompt_token_ids": row} for row in rows]
