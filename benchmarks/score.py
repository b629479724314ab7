"""`sdoh score` with `starter`, beside the paper's gate run plainly and at its fastest.

    python benchmarks/score.py NOTES.parquet

The gate is RoBERTa-base with an untrained head, whose weights do not change its speed. It is timed on a
random sample of the same notes' sentences, already split and with its start-up left out.
"""

import json
import random
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from common import CORES, note_sentences, note_texts, row, sdoh, seconds
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import sdoh_ray

GATE = "FacebookAI/roberta-base"


def plain_rate(model: torch.nn.Module, tokenizer: AutoTokenizer, sentences: list[str]) -> float:
    @torch.inference_mode()
    def run() -> None:
        for start in range(0, len(sentences), 50):
            model(**tokenizer(sentences[start : start + 50], padding=True, truncation=True, return_tensors="pt"))

    return len(sentences) / seconds(run)


def int8_rate(model: torch.nn.Module, tokenizer: AutoTokenizer, sentences: list[str], work: Path) -> float:
    """The better of two ways to use the cores: threads within a batch, or a batch on each."""
    import onnxruntime  # after sdoh_ray, which turns its telemetry off
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    names = ["input_ids", "attention_mask"]
    example = tokenizer(["A short one.", "And one a little longer."], padding=True, return_tensors="pt")
    with warnings.catch_warnings(action="ignore"):
        axes = {name: {0: "batch", 1: "tokens"} for name in names}
        inputs = tuple(example[name] for name in names)
        torch.onnx.export(model, inputs, work / "fp32.onnx", input_names=names, dynamic_axes=axes, dynamo=False)
    optimize_model(str(work / "fp32.onnx"), "bert", 12, 768).save_model_to_file(str(work / "fused.onnx"))
    quantize_dynamic(work / "fused.onnx", work / "int8.onnx", extra_options={"DefaultTensorType": 1})

    def rate(within: int) -> float:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = within
        session = onnxruntime.InferenceSession(work / "int8.onnx", options)

        def run() -> None:
            rows = sorted(tokenizer(sentences, truncation=True).input_ids, key=len)
            batches = [
                tokenizer.pad({"input_ids": rows[i : i + 16]}, return_tensors="np") for i in range(0, len(rows), 16)
            ]
            with ThreadPoolExecutor(CORES // within) as threads:
                list(threads.map(lambda batch: session.run(None, dict(batch)), batches))

        return len(sentences) / seconds(run)

    return max(rate(1), rate(CORES))


def main(notes: Path, work: Path) -> None:
    sample = random.Random(0).sample(note_sentences(notes), 3000)
    tokenizer = AutoTokenizer.from_pretrained(GATE)
    model = AutoModelForSequenceClassification.from_pretrained(GATE, attn_implementation="eager").eval()
    plain, fastest = plain_rate(model, tokenizer, sample[:300]), int8_rate(model, tokenizer, sample, work)
    row(f"{CORES} cores", "sentences a second", "times (b)", "start-up seconds")
    row("(a) RoBERTa-base, Transformers, fp32, batches of 50", plain, f"{plain / fastest:.2f}", "")
    row("(b) RoBERTa-base, ONNX Runtime int8, sorted batches", fastest, 1, "")

    texts = note_texts(notes)
    pq.write_table(pa.table({"note_id": range(len(texts)), "text": texts}), work / "notes.parquet")
    sdoh_ray.load("starter").prepare()
    for name, options in (("in one process", []), ("on Ray Data", ["--address", "local"])):
        elapsed = sdoh("score", work / "notes.parquet", "-o", work / name, *options)
        run = json.loads((work / name / "run.json").read_text())
        rate = run["sentences"] / run["seconds"]["scoring"]
        row(f"(c) `sdoh score`, {name}", rate, rate / fastest, elapsed - run["seconds"]["scoring"])
        print(run["stages"], file=sys.stderr)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
