import csv
import json
import random
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import f1_score
from support import labelled_rows, run, write_csv

from sdoh_ray.data.splits import Split
from sdoh_ray.errors import UserError
from sdoh_ray.evaluation.metrics import score_labels
from sdoh_ray.training.experiment import Experiment
from sdoh_ray.training.job import Job
from sdoh_ray.training.settings import load_settings


def evaluated(sdoh, tmp_path, rows, *arguments):
    status, printed, error = sdoh(
        "evaluate", write_csv(tmp_path / "data.csv", rows), "-o", tmp_path / "out", *arguments
    )
    assert status == 0, error
    return json.loads((tmp_path / "out" / "metrics.json").read_text()), printed


def test_macro_is_given_with_and_without_no_sdoh():
    truth, predicted = np.random.default_rng(0).random((2, 200, 3)) < 0.3
    scores = score_labels(truth, predicted, "abc")
    assert scores["macro"]["f1"] == pytest.approx(f1_score(truth, predicted, average="macro"))
    none = f1_score(~truth.any(axis=1), ~predicted.any(axis=1))
    assert scores["with_none"]["macro"]["f1"] == pytest.approx((3 * scores["macro"]["f1"] + none) / 4)


def test_evaluate_counts_known_errors(sdoh, tiny_cascade, tmp_path):
    rows = [{"text": "She is homeless.", "tags": "housing_undomiciled"}] * 3
    rows += [
        {"text": "He has a cough.", "tags": "housing_poor"},
        {"text": "He is married. <script>", "tags": ""},
    ]
    result, printed = evaluated(sdoh, tmp_path, rows, "--model", tiny_cascade)
    housing = result["labels"]["housing"]
    assert (housing["precision"], housing["recall"], housing["support"], housing["rare"]) == (1, 0.75, 4, True)
    assert housing["f1_interval"][0] < housing["f1"] <= housing["f1_interval"][1]
    assert (result["micro"]["f1"], result["adverse"]["micro"]["precision"]) == (0.75, 1)
    assert result["stages"]["screen"]["lost"] + result["stages"]["gate"]["lost"] == 1
    assert "housing *" in printed
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page


def test_evaluate_counts_flips(sdoh, tiny, tmp_path):
    pair = {"original_sentence": "She is homeless.", "label": "HOUSING", "adverse": "adverse"}
    rows = [pair | {"demographic_inserted": text} for text in ["This woman is homeless."] * 3 + ["This man is stable."]]
    flips = evaluated(sdoh, tmp_path, rows, "--model", tiny)[0]["flips"]
    assert (flips["pairs"], flips["rate"]) == (4, 0.25)


def test_given_splits_choose_the_test_rows_and_repeats_are_counted(sdoh, tiny_gate, tmp_path):
    rows = labelled_rows(6)
    for name, numbers in {"train": "0\n1\n2", "validation": "3", "test": "4\n5\n6\n"}.items():
        (tmp_path / f"{name}.txt").write_text(numbers)
    result, _ = evaluated(sdoh, tmp_path, [*rows, rows[0]], "--model", tiny_gate, "--splits", tmp_path)
    assert (result["sentences"], result["seen_in_training"], result["labels"]["any"]["f1"]) == (3, 1, 1)
    assert result["without_repeats"]["sentences"] == 2


def crossval(data, out, *arguments, status=0):
    options = ["--preset", "tiny", "--set", "epochs=8", "--folds", 2, "--repeats", 1]
    return run("crossval", data, "-o", out, *options, *arguments, status=status)


def macro_f1(out):
    with (out / "folds.csv").open() as file:
        return [float(row["macro_f1"]) for row in csv.DictReader(file)]


def test_crossval_learns_and_a_rerun_does_only_what_is_missing(tmp_path):
    rows = labelled_rows(700)
    rows = [row for row in rows if row["tags"] != "parent"] + [row for row in rows if row["tags"] == "parent"][:3]
    data, out = write_csv(tmp_path / "data.csv", rows), tmp_path / "out"
    assert "Too few examples of parent" in crossval(data, out).stdout
    scores = macro_f1(out)
    assert min(scores) > 0.75
    assert sorted(pq.read_table(out / "predictions.parquet")["row"].to_pylist()) == list(range(len(rows)))
    assert json.loads((out / "summary.json").read_text())["metrics"]["macro_f1"]["mean"] == np.mean(scores)

    kept = (out / "runs" / "0-0.json").stat().st_mtime_ns
    (out / "runs" / "0-1.json").unlink()
    crossval(data, out)
    assert macro_f1(out) == pytest.approx(scores, abs=0.1)
    assert (out / "runs" / "0-0.json").stat().st_mtime_ns == kept
    assert "other settings" in crossval(data, out, "--set", "seed=5", status=2).stderr


@pytest.mark.parametrize("edited", ["template text", "split rows", None])
def test_a_rerun_stops_if_a_file_of_its_settings_was_edited(edited, labelled, tmp_path):
    template, out = tmp_path / "prompt.jinja", tmp_path / "out"
    template.write_text("Tags of {{ text }}:")
    settings = load_settings("tiny-llama", [f"template={template}"])
    experiment = Experiment([str(labelled)], str(out), settings)
    examples, labels = experiment.labelled
    job = Job(settings, labels, None, Split(examples[2:], examples[:1], examples[1:2]))
    experiment.claim({}, job)
    if edited == "split rows":
        job = replace(job, split=Split(examples[2:], examples[1:2], examples[:1]))
    elif edited:
        key = job.key(1)
        template.write_text("Needs of {{ text }}:")
        assert job.key(1) != key
    else:  # a folder of 0.1.0 records neither, and still resumes
        manifest = json.loads((out / "experiment.json").read_text())
        del manifest["template text"], manifest["split rows"]
        (out / "experiment.json").write_text(json.dumps(manifest))
        experiment.claim({}, job)
        edited, experiment.settings = "settings", load_settings("tiny")
    with pytest.raises(UserError, match=f"other {edited}"):
        experiment.claim({}, job)


def test_crossval_scores_at_chance_on_shuffled_labels_with_repeated_rows(tmp_path):
    rows = [row | {"text": f"Bed{number}: {row['text']}"} for number, row in enumerate(labelled_rows(150))]
    tags = random.Random(0).sample([row["tags"] for row in rows], len(rows))
    shuffled = [row | {"tags": tag} for row, tag in zip(rows, tags, strict=True)]
    crossval(write_csv(tmp_path / "data.csv", shuffled * 6), tmp_path / "out")  # a leak would be memorised
    assert max(macro_f1(tmp_path / "out")) < 0.3


@pytest.mark.engines
def test_crossval_takes_an_llm(labelled, tmp_path):
    crossval(labelled, tmp_path / "out", "--preset", "tiny-llama", "--set", "epochs=4")
    assert min(macro_f1(tmp_path / "out")) > 0.7


@pytest.mark.engines
def test_ablation(labelled, tmp_path):
    sets = ["--features", "none", "--features", "pos,dep"]
    run("ablate", labelled, "-o", tmp_path, "--preset", "tiny", "--set", "epochs=10", "--seeds", 1, *sets)
    with (tmp_path / "runs.csv").open() as file:
        scores = {row["features"]: float(row["macro_f1"]) for row in csv.DictReader(file)}
    assert list(scores) == ["none", "pos+dep"]
    assert min(scores.values()) > 0.6
    assert len((tmp_path / "curves.csv").read_text().splitlines()) == 1 + 2 * 10
    assert (tmp_path / "curves.svg").read_text().startswith("<svg")
