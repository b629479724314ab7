"""PyTorch and Transformers as every stage wants them: quiet, and in bf16 where that is fast."""

import os

import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# On an H100, PyTorch prefers cuDNN's attention, which builds a plan for each new shape. Few of our batches share one.
torch.backends.cuda.enable_cudnn_sdp(False)
torch.backends.cudnn.allow_tf32 = False  # or fp32 convolutions keep only ten bits

# On a CPU, oneDNN keeps buffers for each of the last 1,024 shapes, which adds gigabytes to a long run and no speed.
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def fast_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the hardware has it. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) == torch.bfloat16)
