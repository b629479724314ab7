"""`sdoh ablate`: one split, several sets of features, several seeds each."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from sdoh_ray.data.splits import DEFAULT_SHARES, Split
from sdoh_ray.errors import UserError
from sdoh_ray.evaluation.page import svg
from sdoh_ray.storage import write_whole
from sdoh_ray.training.experiment import Experiment, measure
from sdoh_ray.training.job import Job
from sdoh_ray.training.settings import EncoderSettings

_SPACY_ONLY = ["pos", "dep", "ent"]  # the features that need no licensed or unpackaged resource


def ablate(experiment: Experiment, sets: Sequence[str], seeds: int, splits: str | None) -> list[dict[str, Any]]:
    """Run what is missing, and write the results. Returns a row per set of features."""
    settings, (examples, labels) = experiment.settings, experiment.labelled
    if not isinstance(settings, EncoderSettings):
        raise UserError("Only an encoder takes features. Give an encoder's preset.")
    every = settings.features or _SPACY_ONLY
    names = list(dict.fromkeys(name.replace(",", "+") for name in sets or ["none", *every, ",".join(every)]))
    shares = settings.split if len(settings.split) == 3 else DEFAULT_SHARES
    split = Split.read(splits, examples) if splits else Split.stratified(examples, labels, shares, settings.seed)
    if not split.test:
        raise UserError(f"{splits} has no test rows. Give splits that do, or leave --splits out.")
    jobs = {
        (name, seed): Job.plan(
            settings.model_copy(update={"features": [] if name == "none" else name.split("+"), "seed": seed}),
            labels,
            split,
        )
        for name in names
        for seed in range(settings.seed, settings.seed + seeds)
    }
    results = experiment.run({f"{name}-{seed}": job for (name, seed), job in jobs.items()}, {"splits": splits})

    runs, curves = [], []
    for ((name, seed), job), result in zip(jobs.items(), results.values(), strict=True):
        runs.append({"features": name, "seed": seed, "epoch": result["best_epoch"]} | measure(job, result))
        curves += [{"features": name, "seed": seed} | epoch for epoch in result["history"]]
    experiment.write_csv("runs.csv", runs)
    experiment.write_csv("curves.csv", curves)
    with tempfile.TemporaryDirectory() as scratch:
        split.write(Path(scratch), labels)
        for path in Path(scratch).iterdir():
            write_whole(experiment.folder / "splits" / path.name, path.read_bytes())

    rows = []
    figure = Figure(figsize=(7, 4.5))
    axes = figure.subplots()
    for name in names:
        scores, epochs = np.array([(run["macro_f1"], run["epoch"]) for run in runs if run["features"] == name]).T
        rows.append({"features": name, "test macro-F1": scores.mean(), "min": scores.min(), "max": scores.max()})
        curve = np.array([row["macro_f1"] for row in curves if row["features"] == name]).reshape(seeds, -1)
        x = np.arange(curve.shape[1]) + 1
        (line,) = axes.plot(x, curve.mean(axis=0), label=f"{name} ({scores.mean():.2f})")
        axes.fill_between(x, curve.min(axis=0), curve.max(axis=0), color=line.get_color(), alpha=0.12, linewidth=0)
        axes.plot(epochs.mean(), scores.mean(), "^", color=line.get_color())
    axes.set(
        xlabel="epoch",
        ylabel="macro-F1",
        title="Validation by epoch; triangles are test scores at the kept epoch",
    )
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend(frameon=False)
    write_whole(experiment.folder / "curves.svg", svg(figure).encode())
    return rows
