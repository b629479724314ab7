"""`sdoh crossval`: repeated k-fold cross-validation."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sdoh_ray.data.labelled import category_matrix
from sdoh_ray.data.splits import LEFT_OUT, Split, stratify
from sdoh_ray.evaluation.metrics import RARE
from sdoh_ray.storage import write_whole
from sdoh_ray.training.experiment import Experiment, measure
from sdoh_ray.training.job import Job

_SUMMARISED = ("macro_", "micro_", "weighted_", "with_none_", "accuracy")


def crossval(experiment: Experiment, folds: int, repeats: int) -> dict[str, Any]:
    """Run the folds that are missing, and write the results. Returns `summary.json`."""
    jobs = fold_jobs(experiment, folds, repeats)
    results = experiment.run({f"{r}-{f}": job for (r, f), job in jobs.items()}, {"folds": folds})
    rows, predictions, counts = [], [], []
    for ((repeat, fold), job), result in zip(jobs.items(), results.values(), strict=True):
        place = {"repeat": repeat, "fold": fold}
        rows.append(place | measure(job, result) | {"epoch": result["best_epoch"]})
        counts += [place | {"part": part} | own for part, own in job.split.counts(job.labels).items()]
        names = np.array(list(job.labels.categories))
        truth = category_matrix(job.split.test, job.labels)
        predictions += [
            place
            | {
                "row": example.number,
                "text": example.text,
                "truth": ",".join(names[has]),
                "predicted": ",".join(names[found]),
            }
            | {f"{name}_score": score for name, score in zip(names, scores, strict=True)}
            for example, has, found, scores in zip(
                job.split.test, truth, result["predicted"], result["scores"], strict=True
            )
        ]
    experiment.write_csv("folds.csv", rows)
    experiment.write_csv("counts.csv", counts)
    with (experiment.folder / "predictions.parquet").open("wb") as file:
        pq.write_table(pa.Table.from_pylist(predictions), file)

    columns = {name: [row[name] for row in rows] for name in rows[0] if name.startswith(_SUMMARISED)}
    summary = {
        "metrics": {
            name: {
                "min": min(values),
                "max": max(values),
                "mean": np.mean(values),
                "std": np.std(values, ddof=1),
            }
            for name, values in columns.items()
        },
        "rare": names[category_matrix(experiment.labelled[0], job.labels).sum(axis=0) < max(RARE, folds)].tolist(),
        "left_out": len(experiment.labelled[0]) - len(predictions) // repeats,
    }
    write_whole(experiment.folder / "summary.json", json.dumps(summary, indent=2).encode() + b"\n")
    return summary


def fold_jobs(experiment: Experiment, folds: int, repeats: int) -> dict[tuple[int, int], Job]:
    """Each fold sets its own validation rows aside, so its test rows choose neither epoch nor thresholds."""
    settings, (examples, labels) = experiment.settings, experiment.labelled
    jobs = {}
    for repeat in range(repeats):
        parts = stratify(examples, labels, [1 / folds] * folds, settings.seed + repeat)
        for fold in range(folds):
            test = [example for example, part in zip(examples, parts, strict=True) if part == fold]
            rest = [example for example, part in zip(examples, parts, strict=True) if part not in (fold, LEFT_OUT)]
            own = settings.model_copy(update={"seed": settings.seed + repeat * folds + fold})
            split = Split.stratified(rest, labels, settings.split[:2], own.seed)
            jobs[repeat, fold] = Job.plan(own, labels, replace(split, test=test))
    return jobs
