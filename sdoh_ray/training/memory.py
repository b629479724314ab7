"""Say how much memory an LLM fine-tune will take per worker, before any weights are fetched."""

from dataclasses import replace

from sdoh_ray.errors import UserError
from sdoh_ray.models.llm import Prompts
from sdoh_ray.models.llm_size import GIB, Shape
from sdoh_ray.training.job import Job
from sdoh_ray.training.prompted import llm_config
from sdoh_ray.training.settings import LlmSettings

RESERVE = 1.1  # for fragments and buffers
RUNTIME = 1 * GIB  # CUDA's context, or a CPU process's libraries


def estimate(shape: Shape, settings: LlmSettings, workers: int, tokens: int) -> dict[str, float]:
    """Bytes per worker by use, for a batch of `tokens` tokens on each, in bf16."""
    slices = workers if settings.is_sharded(workers) else 1
    # What a layer keeps of a token for the backward pass. Dropout keeps a copy and a mask of each adapter's input.
    adapter_inputs = 6 * shape.hidden + shape.intermediate
    per_layer = 2 * (8 * shape.hidden + 2 * shape.key_value + 2 * shape.intermediate + adapter_inputs)
    per_layer += 4 * adapter_inputs if settings.lora_dropout else 0
    kept = shape.layers * 2 * shape.hidden + per_layer if settings.gradient_checkpointing else shape.layers * per_layer
    answer_tokens = 0 if settings.method == "head" else 12 * -(-settings.batch_size // workers)
    return {
        "weights": 2 * shape.parameters / slices,
        "gathered weights": 0 if slices == 1 else 4 * max(shape.layer_parameters, shape.hidden * shape.vocabulary),
        "adapter and optimizer": 20 * shape.adapter_parameters(settings.lora_rank) / slices,
        "activations": tokens * (kept + per_layer) + 14 * answer_tokens * shape.vocabulary,
    }


def total(parts: dict[str, float]) -> float:
    return RESERVE * sum(parts.values()) + RUNTIME


def job_size(job: Job, settings: LlmSettings) -> tuple[Shape, int]:
    """The model's shape, and the tokens in the job's largest batch."""
    assert job.base
    shape = Shape.read(job.base.fetch(weights=False))
    config, tokenizer = llm_config(settings, job.labels, job.base)
    longest = sorted((example.text for example in job.split.train), key=len)[-settings.batch_size :]
    prompts = Prompts(tokenizer, config)
    rows = prompts.rows(longest)[0] if settings.method == "head" else prompts.whole(longest)
    return replace(shape, layers=settings.layers or shape.layers), len(rows) * max(map(len, rows))


def check_plan(job: Job, settings: LlmSettings, workers: int, device: str, available: float | None) -> str:
    """The plan, in a line. Stops if a worker's `available` bytes cannot hold it."""
    shape, tokens = job_size(job, settings)

    def needed(count: int) -> float:
        return total(estimate(shape, settings, count, -(-tokens // count)))

    parts = estimate(shape, settings, workers, -(-tokens // workers))
    plan = f"Each of {workers} {device} will need about {needed(workers) / GIB:.1f} GiB"
    if available and needed(workers) > available:
        enough = next((count for count in range(workers, 257) if needed(count) <= available), None)
        advice = f"Use --workers {enough} on as many such GPUs" if enough and device == "GPUs" else "Use larger GPUs"
        raise UserError(f"{plan}, and has {available / GIB:.1f}. {advice}, a smaller batch_size, or a smaller base.")
    return f"{plan} ({', '.join(f'{name} {size / GIB:.1f}' for name, size in parts.items() if size)})."
