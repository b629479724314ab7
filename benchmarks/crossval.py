"""`sdoh crossval` beside a plain loop over Transformers' `Trainer`, on the same cores, folds and epochs.

    python benchmarks/crossval.py DATA... [--folds 2] [--epochs 6]

Both fine-tune all the weights of one encoder, with the same rate and batch size, and keep the best epoch.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from common import CORES, row, sdoh, seconds
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

from sdoh_ray.data.labelled import category_matrix
from sdoh_ray.evaluation.metrics import score_labels
from sdoh_ray.training.crossval import fold_jobs
from sdoh_ray.training.experiment import Experiment
from sdoh_ray.training.job import Job
from sdoh_ray.training.settings import load_settings

BASE = "sentence-transformers/all-MiniLM-L12-v2"


def trainer_fold(job: Job, folder: Path) -> float:
    settings, names = job.settings, list(job.labels.categories)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    train, validation, test = (
        [
            {**tokenizer(example.text, truncation=True), "labels": wanted.astype("f").tolist()}
            for example, wanted in zip(part, category_matrix(part, job.labels), strict=True)
        ]
        for part in job.split.parts.values()
    )
    arguments = TrainingArguments(
        folder,
        num_train_epochs=settings.epochs,
        learning_rate=settings.learning_rate,
        warmup_steps=1 / 16,
        per_device_train_batch_size=settings.batch_size,
        per_device_eval_batch_size=settings.batch_size,
        eval_strategy="epoch",
        save_strategy="best",
        save_only_model=True,
        metric_for_best_model="loss",
        load_best_model_at_end=True,
        report_to="none",
        disable_tqdm=True,
    )
    model = AutoModelForSequenceClassification.from_pretrained(
        BASE, num_labels=len(names), problem_type="multi_label_classification"
    )
    trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=validation, processing_class=tokenizer)
    trainer.train()
    predicted = trainer.predict(test).predictions > 0
    return score_labels(category_matrix(job.split.test, job.labels), predicted, names)["macro"]["f1"]


def main(data: list[str], folds: int, epochs: int, work: Path) -> None:
    overrides = [f"base={BASE}", "lora_rank=0", "learning_rate=2e-4", "transformer_dropout=true", f"epochs={epochs}"]
    options = [f"--set={override}" for override in overrides]
    ours = sdoh("crossval", *data, "-o", work / "ours", "--folds", folds, "--repeats", 1, *options)
    our_f1 = json.loads((work / "ours" / "summary.json").read_text())["metrics"]["macro_f1"]["mean"]

    jobs = fold_jobs(Experiment(data, "", load_settings("encoder", overrides)), folds, 1)
    scores: list[float] = []
    plain = seconds(lambda: scores.extend(trainer_fold(job, work / str(fold)) for (_, fold), job in jobs.items()))
    row(f"{folds} folds, {epochs} epochs, {CORES} cores", "seconds", "macro-F1")
    row("a loop over `Trainer`", plain, f"{np.mean(scores):.3f}")
    row("`sdoh crossval`, start-up included", ours, f"{our_f1:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--folds", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=6)
    with tempfile.TemporaryDirectory() as folder:
        main(**vars(parser.parse_args()), work=Path(folder))
