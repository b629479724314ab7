import json
import shutil
import subprocess

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file
from support import (
    SDOH,
    committed_checkpoint,
    is_loopback,
    job_for,
    kill_tree,
    labelled_rows,
    listeners_until_it_ends,
    train_here,
    wait_for,
    write_csv,
)

import sdoh_ray
from sdoh_ray.data.labelled import Example, category_matrix
from sdoh_ray.data.splits import LEFT_OUT, stratify
from sdoh_ray.labels import SDOH as LABELS
from sdoh_ray.training.loop import fit
from sdoh_ray.training.settings import PRESETS, load_settings


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_a_seed_fixes_the_model_and_a_resumed_run_ends_the_same(labelled, tmp_path):
    job = job_for(labelled, "tiny", "epochs=2", "checkpoint_seconds=0")
    saved = []
    fit(job, tmp_path / "whole", on_checkpoint=lambda f: saved.append(shutil.copytree(f, tmp_path / str(len(saved)))))
    fit(job, tmp_path / "again")
    fit(job, tmp_path / "resumed", resume=saved[30])
    fit(job_for(labelled, "tiny", "epochs=2", "seed=1"), tmp_path / "other")
    for name in ("again", "resumed"):
        torch.testing.assert_close(weights(tmp_path / name), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert not torch.equal(*(weights(tmp_path / name)["head.output.weight"] for name in ("other", "whole")))


def test_the_best_epoch_is_kept_and_not_the_last(labelled, tmp_path):
    job = job_for(labelled, "tiny", "epochs=6", "keep_best=loss")
    job.split.validation[:] = [Example(example.text, ()) for example in job.split.validation]  # learning now hurts
    state = fit(job, tmp_path)
    assert state.best_epoch == 1 + np.argmin([epoch["validation_loss"] for epoch in state.history]) < 6
    assert sdoh_ray.load(tmp_path, precise=True).score("She is homeless.") == []


def test_training_can_go_on_from_a_model(tiny_cascade, tmp_path):
    rows = [row for row in labelled_rows(60) if row["tags"] in ("", "parent")]
    settings = [f"start_from={tiny_cascade}", "epochs=1", "learning_rate=1e-5", "head_learning_rate=1e-5"]
    model = sdoh_ray.load(train_here(tmp_path / "model", write_csv(tmp_path / "few.csv", rows), "tiny", *settings))
    assert [finding.attribute for finding in model.score("She is a widow.")] == ["widowed"]


def test_two_workers_train_privately_and_resume_after_a_kill(labelled, tmp_path):
    model = tmp_path / "model"
    command = [*SDOH, "train", labelled, "-o", model, "--preset", "tiny", "--workers", "2", "--set", "epochs=16"]
    first = psutil.Popen([*command, "--set", "checkpoint_seconds=1"])
    wait_for(lambda: committed_checkpoint(tmp_path))
    kill_tree(first)
    assert not model.exists()

    second = psutil.Popen([*command, "--set", "checkpoint_seconds=1"], stderr=subprocess.PIPE, text=True)
    assert all(map(is_loopback, listeners_until_it_ends(second)))
    progress = second.stderr.read()
    assert second.returncode == 0, progress
    assert progress.startswith("Step ")
    assert not progress.startswith("Step 1 of")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert [finding.category for finding in sdoh_ray.load(model).score("She is homeless.")] == ["housing"]
    assert json.loads((model / "splits" / "counts.json").read_text())["train"]["housing"] > 10


@pytest.mark.parametrize("preset", sorted(PRESETS.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_preset_loads_by_name_or_as_a_file(preset):
    assert load_settings(preset.stem, ["epochs=7"]) == load_settings(str(preset), ["epochs=7"])
    assert load_settings(preset.stem, ["learning_rate=1e-4"]).learning_rate == 1e-4


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--preset", "huge"], "no preset 'huge'"),
        (["--set", "epoch=2"], "epoch: there is no such setting"),
        (["--set", "epochs=0"], "greater than 0"),
        (["--set", "epochs"], "KEY=VALUE"),
        (["--set", "base=./missing"], "no folder ./missing"),
    ],
)
def test_bad_settings_are_one_line_errors(sdoh, labelled, tmp_path, arguments, message):
    status, _, error = sdoh("train", labelled, "-o", tmp_path / "model", *arguments)
    assert (status, error.count("\n")) == (2, 1)
    assert message in error
    assert not any(tmp_path.iterdir())


def test_a_model_is_never_overwritten(sdoh, labelled, tiny):
    status, _, error = sdoh("train", labelled, "-o", tiny, "--preset", "tiny")
    assert status == 2
    assert "already holds something" in error


@pytest.mark.parametrize("stock_phrase", [False, True])
def test_splits_keep_texts_and_patients_together(stock_phrase):
    examples = [
        Example(f"{row['text']} {number % 550}", tuple(filter(None, [row["tags"]])), group=str(number // 2))
        for number, row in enumerate((labelled_rows(550) * 2)[:600])
    ]
    examples += [Example("No allergies.", (), group=str(patient)) for patient in range(300) if stock_phrase]
    parts = stratify(examples, LABELS, [0.6, 0.2, 0.2], seed=0)
    kept = [(example, part) for example, part in zip(examples, parts, strict=True) if part != LEFT_OUT]
    for key in ("text", "group"):
        assert len({(getattr(e, key), part) for e, part in kept}) == len({getattr(e, key) for e, _ in kept})
    assert stock_phrase or len(kept) == len(examples)
    present = category_matrix(examples, LABELS)
    assert present[parts == 2].sum(axis=0) / present.sum(axis=0) == pytest.approx(0.2, abs=0.08)


def test_folds_may_share_a_gpu_but_the_workers_of_one_run_do_not(monkeypatch):
    from sdoh_ray.ray_cluster import Capacity
    from sdoh_ray.training.ray_train import Workers

    nodes = [{"CPU": 8, "GPU": 2}]
    monkeypatch.setattr(Capacity, "of_cluster", lambda: Capacity(nodes, nodes))
    assert [Workers.fitting(load_settings("encoder"), count).gpus for count in (1, 2)] == [0.25, 1]
