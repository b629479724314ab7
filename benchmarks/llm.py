"""The LLM labellers on one split, and their speed beside the paper's way of running the same model.

    python benchmarks/llm.py WORK train|table|speed

WORK is the folder that recipe/prepare.py wrote. `train` must come first, and makes only what is missing.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import torch
from common import CORES, ROOT, row, sdoh, seconds

import sdoh_ray
from sdoh_ray.data.labelled import read_examples
from sdoh_ray.evaluation.evaluate import evaluate

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESETS = {
    "gate": ["gate"],
    "head": ["starter-llama"],
    "generative": ["starter-llama", "--set", "method=generative"],
    "encoder": ["encoder", "--set", "epochs=2"],
    "few-shot": ["few-shot", "--set", f"base={BASE}"],
}
PAPER_REPLY_TOKENS = 6  # few, to favour the paper's way: left alone, this model writes on for much longer
NOTE_SENTENCES = 5000


def data(work: Path) -> list[Path]:
    return [work / "note_sentences.csv", ROOT / "sdoh_ray" / "written" / "mixed.csv"]


def train(work: Path) -> None:
    for name, preset in PRESETS.items():
        if not (work / name).exists():
            sdoh("train", *data(work), "-o", work / name, "--preset", *preset, "--set", "split=[0.6,0.2,0.2]")
    for name, gate in (("two-step", ["--gate", work / "gate"]), ("screened", [])):
        if not (work / name).exists():
            notes = ["--notes", work / "train_notes.parquet", "--max-sentences", 12_000]
            sdoh("cascade", "--labeller", work / "head", *gate, *notes, "-o", work / name)


def table(work: Path) -> None:
    row("model", "macro-F1", "micro-F1", "the paper's macro-F1", "sentences a second")
    for name in ("few-shot", "generative", "head", "encoder", "two-step"):
        with tempfile.TemporaryDirectory() as out:
            sdoh("evaluate", *data(work), "--model", work / name, "--splits", work / "head" / "splits", "-o", out)
            result = json.loads(Path(out, "metrics.json").read_text())
        scores = result["macro"], result["micro"], result["with_none"]["macro"]
        row(name, *(f"{score['f1']:.3f}" for score in scores), result["sentences_per_second"])


def papers_rate(model: torch.nn.Module, prompts: list[list[int]]) -> float:
    reply = {"min_new_tokens": PAPER_REPLY_TOKENS, "max_new_tokens": PAPER_REPLY_TOKENS, "do_sample": False}

    def generate(rows: list[list[int]]) -> None:
        for prompt in rows:
            model.generate(torch.tensor([prompt], device=model.device), **reply).cpu()

    generate(prompts[:2])
    return len(prompts) / seconds(lambda: generate(prompts))


def speed(work: Path) -> None:
    examples, labels = read_examples([str(work / "real_test.csv")])
    examples = examples[:NOTE_SENTENCES]
    few_shot = sdoh_ray.load(work / "few-shot").labeller
    prompts, _ = few_shot.prompts.rows([example.text for example in random.Random(0).sample(examples, 25)])
    paper = papers_rate(few_shot.engine.model, prompts)
    row(f"{len(examples):,} sentences of whole notes, {CORES} cores", "sentences a second", "times", "micro-F1")
    row(f"the paper's way ({len(few_shot.prompts.before)}-token prompt)", paper, 1, "")
    for name in ("head", "two-step", "screened"):
        result, _ = evaluate(sdoh_ray.load(work / name), examples, labels)
        rate = result["sentences_per_second"]
        row(name, rate, rate / paper, f"{result['micro']['f1']:.3f}")
        print(result["stages"], file=sys.stderr)


if __name__ == "__main__":
    {"train": train, "table": table, "speed": speed}[sys.argv[2]](Path(sys.argv[1]))
