"""The paper's two models on one GPU: training steps, scoring beside the paper's way, and bf16 against fp32.

    python benchmarks/gpu.py [--tiny]

The models have the true shapes and random weights, so nothing is downloaded. It needs neither Ray, vLLM nor an
installed sdoh-ray. `--tiny` takes the same steps with tiny models, on a CPU too.
"""

import argparse
import gc
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
import pyarrow as pa
import stand_ins
import torch
import transformers
from common import CORES, row, seconds
from llm import papers_rate
from safetensors.numpy import load_file, save_file
from score import plain_rate
from stand_ins import Text
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import sdoh_ray
from sdoh_ray.cascade import Cascade, Gate, Stage, Tally, present
from sdoh_ray.data.labelled import Example
from sdoh_ray.data.splits import Split
from sdoh_ray.labels import SDOH
from sdoh_ray.loading import load_stage
from sdoh_ray.models.folder import WEIGHTS
from sdoh_ray.models.llm_size import GIB, Shape
from sdoh_ray.models.torch_setup import best_device, fast_dtype
from sdoh_ray.sentences import sentence_table
from sdoh_ray.training import memory
from sdoh_ray.training.job import Job
from sdoh_ray.training.loop import fit
from sdoh_ray.training.settings import LlmSettings, load_settings

PASSING = 0.07
PAPER_PROMPT_TOKENS = 317  # its Appendix C
ON_GPU = torch.cuda.is_available()


@dataclass(frozen=True)
class Size:
    name: str
    roberta: dict
    llama: dict
    steps: int
    calls: tuple[int, int]  # sentences in a large call and in a small one
    seconds: float  # for each rate, at least
    generated: int  # sentences that the paper's way labels
    compared: int  # sentences scored again in fp32


FULL = Size(
    name="the shapes of RoBERTa-base and Llama 3.1 8B",
    roberta=stand_ins.ROBERTA_BASE,
    llama=stand_ins.LLAMA_8B,
    steps=10,
    calls=(10_000, 500),
    seconds=8,
    generated=50,
    compared=2000,
)
TINY = Size(
    name="tiny shapes",
    roberta=stand_ins.ROBERTA_BASE | stand_ins.TINY,
    llama=stand_ins.LLAMA_8B | stand_ins.TINY | {"num_key_value_heads": 2},
    steps=3,
    calls=(400, 100),
    seconds=0,
    generated=3,
    compared=200,
)


class GateByLot(Gate):
    """The gate runs in full, but lots decide what passes: random weights would pass the longest or the shortest."""

    def margins(self, sentences: pa.Array) -> np.ndarray:
        count = len(super().margins(sentences))
        return np.random.default_rng(0).permutation(count) - count + round(count * PASSING)


@contextmanager
def random_weights() -> Iterator[None]:
    """All that is swapped in the product: where Llama's weights come from, and the choice of PyTorch to run both."""
    with (
        patch("sdoh_ray.models.llm_transformers.load_base", stand_ins.random_llama),
        patch("sdoh_ray.training.llm.load_base", stand_ins.random_llama),
        patch("sdoh_ray.models.llm_vllm.runs_here", lambda: False),
        patch("sdoh_ray.models.encoder.has_gpu", lambda: True),
    ):
        yield


def train(name: str, folder: Path, preset: str, overrides: list[str], text: Text, steps: int) -> Path:
    """A few steps of the training loop on tags given in turn, and a row of their time and memory."""
    settings = load_settings(preset, ["epochs=1", *overrides])
    tags = [(tag.name,) for tag in SDOH.outputs if tag.attribute or not SDOH.attribute_columns(tag.category)] + [()]
    sentences = text.sentences((steps + 1) * settings.batch_size)
    examples = [Example(sentence, tags[i % len(tags)]) for i, sentence in enumerate(sentences)]
    job = Job.plan(settings, SDOH, Split(examples[settings.batch_size :], examples[: settings.batch_size], []))
    planned = peak = ""
    if isinstance(settings, LlmSettings):
        shape, tokens = memory.job_size(job, settings)
        planned = memory.total(memory.estimate(shape, settings, 1, tokens)) / GIB

    times = []

    def on_step(_: object) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter())

    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    [epoch] = fit(job, folder, on_step=on_step).history
    if ON_GPU:
        peak = f"{torch.cuda.max_memory_allocated() / GIB:.1f} / {torch.cuda.max_memory_reserved() / GIB:.1f}"
    step = np.diff(times[:-1]).mean()  # the first step warms up, and the last one validates
    row(name, settings.batch_size, f"{step:.3f}", f"{epoch['validation_loss']:.3f}", peak, planned)
    gc.collect()
    torch.cuda.empty_cache()
    return folder


def spread_gate(folder: Path, sentences: list[str]) -> None:
    """Stretch a gate's logits, which are all alike, so that 7% are positive and 5% within 2 of the threshold."""
    scores = sdoh_ray.load(folder, precise=True).labeller.scores(pa.array(sentences))[:, 0].astype(float)
    logits = np.log(scores / (1 - scores))
    middle = np.quantile(logits, 1 - PASSING)
    stretch = 2 / np.quantile(np.abs(logits - middle), 0.05)
    weights = load_file(folder / WEIGHTS)
    weights["head.output.weight"] = (stretch * weights["head.output.weight"]).astype(np.float32)
    weights["head.output.bias"] = (stretch * (weights["head.output.bias"] - middle)).astype(np.float32)
    save_file(weights, folder / WEIGHTS)


def spread_head(folder: Path) -> None:
    """A head that has hardly left zero finds nothing, in bf16 and fp32 alike. Give it logits of both signs."""
    head = load_file(folder / WEIGHTS)
    shape = head["weight"].shape
    head["weight"] = np.random.default_rng(0).normal(0, 2 / shape[1] ** 0.5, shape).astype(np.float32)
    save_file(head, folder / WEIGHTS)


def rate(work: Callable[[pa.Table], object], text: Text, call: int, least_seconds: float) -> float:
    """Sentences a second, over calls on new sentences. Each ends with its answers on the host."""

    def timed() -> float:
        sentences = sentence_table(text.sentences(call), whole=True)
        return seconds(lambda: work(sentences))

    timed()
    times = [timed()]
    while sum(times) < least_seconds:
        times.append(timed())
    return call * len(times) / sum(times)


def papers_gate(base: Path, sentences: list[str]) -> float:
    model = AutoModelForSequenceClassification.from_pretrained(base, dtype=torch.float32).to(best_device()).eval()
    tokenizer = AutoTokenizer.from_pretrained(base)

    def run(**batch: torch.Tensor) -> torch.Tensor:
        return model(**{name: tensor.to(model.device) for name, tensor in batch.items()}).logits.cpu()

    plain_rate(run, tokenizer, sentences[:100])
    return plain_rate(run, tokenizer, sentences)


def papers_labeller(labeller: Stage, text: Text, count: int) -> float:
    rows = [text.tokens[:PAPER_PROMPT_TOKENS] + own for own in labeller.prompts.whole(text.sentences(count))]
    return papers_rate(labeller.engine.model, rows)


def speed(model: Cascade, roberta: Path, text: Text, size: Size) -> None:
    gate = papers_gate(roberta, text.sentences(size.calls[0]))
    labeller = papers_labeller(model.labeller, text, size.generated)
    both = Tally()
    ways = [
        ("the gate alone", lambda table: model.margins(table["sentence"], Tally()), gate),
        ("the labeller alone", lambda table: model.label(table, Tally()), labeller),
        ("the two together", lambda table: model.find(table, both), 1 / (1 / gate + PASSING / labeller)),
    ]
    row("sentences a second", *(f"calls of {call:,}" for call in size.calls), "the paper's way", "times")
    for name, work, papers in ways:
        large, small = (rate(work, text, call, size.seconds) for call in size.calls)
        row(name, large, small, papers, large / papers)
    print(
        f"Together, {both['labeller.sentences'] / both['gate.sentences']:.1%} of sentences reached the labeller, and "
        f"the gate took {both['gate.seconds'] / (both['gate.seconds'] + both['labeller.seconds']):.0%} of the time. "
        "The paper's way for the two is computed from its rows above.\n"
    )


def compare(name: str, stage: Stage, sentences: list[str]) -> None:
    fast = stage.scores(pa.array(sentences))
    plain = sdoh_ray.load(stage.folder, precise=True).labeller.scores(pa.array(sentences))
    found = present(stage, plain)
    differences = np.abs(fast - plain)
    differ = int((present(stage, fast) != found).sum())
    row(name, found.size, int(found.sum()), differ, f"{differences.mean():.5f}", f"{differences.max():.5f}")


def main(size: Size, work: Path) -> None:
    text, device = Text(), best_device()
    roberta = stand_ins.write_roberta(work / "roberta", size.roberta, text)
    llama = stand_ins.write_llama(work / "llama", size.llama, text)
    sample = text.sentences(size.compared)
    tokens = np.mean(list(map(len, text.tokenizer.encode_batch_fast(sample))))
    print(
        f"{torch.cuda.get_device_name() if ON_GPU else 'No GPU'}, {CORES} cores, "
        f"torch {torch.__version__}, transformers {transformers.__version__}.\n"
        f"The weights are RANDOM, in {size.name} (a labeller of {Shape.read(llama).parameters:,} parameters).\n"
        f"So this says nothing of accuracy. The tokenizer and text are made up: {tokens:.1f} tokens a sentence.\n"
    )

    row("training", "batch", "seconds a step", "validation loss", "peak GiB, in use / reserved", "planned GiB")
    gate = train("gate, all weights", work / "gate", "paper-binary", [f"base={roberta}"], text, size.steps)
    for method in ("generative", "head"):
        overrides = [f"base={llama}", f"method={method}"]
        train(f"LoRA, {method}", work / method, "llama-8b", overrides, text, size.steps)
    spread_gate(gate, sample)
    spread_head(work / "head")
    print()

    gates = {"gate": GateByLot(load_stage(gate, is_gate=True), 0.5)}
    model = replace(sdoh_ray.load(work / "head"), gates=gates)
    model.labeller.engine.packed = True  # as on a GPU, so that `--tiny` tries it
    speed(model, roberta, text, size)

    precision = str(fast_dtype(device)).removeprefix("torch.")
    row(f"{precision} against float32", "decisions", "positive", "that differ", "mean score gap", "largest")
    compare("gate", gates["gate"].stage, sample)
    compare("labeller", model.labeller, sample)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="tiny models and few sentences")
    tiny = parser.parse_args().tiny
    if not (tiny or (ON_GPU and torch.cuda.get_device_properties(0).total_memory > 60 * GIB)):
        parser.error("The true shapes need a GPU of 80 GB. Add --tiny to try the steps without one.")
    with tempfile.TemporaryDirectory() as folder, random_weights():
        main(TINY if tiny else FULL, Path(folder))
