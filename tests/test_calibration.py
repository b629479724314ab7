from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from support import note_rows, train_here

import sdoh_ray
from sdoh_ray.batch import audit
from sdoh_ray.cascade import Tally
from sdoh_ray.models.windows import sigmoid
from sdoh_ray.sentences import sentence_table
from sdoh_ray.training.calibration import conformal_bound
from sdoh_ray.training.decisions import best_temperature


def test_the_cascade_keeps_each_category_and_drops_most_sentences(tiny, tiny_cascade):
    sentences = sentence_table([note["text"] for note in note_rows(300, seed=9)])
    tally = Tally()
    kept = Counter(sdoh_ray.load(tiny_cascade).find(sentences, tally)["category"].to_pylist())
    everything = Counter(sdoh_ray.load(tiny).find(sentences)["category"].to_pylist())
    assert len(everything) == 6
    assert all(kept[category] >= 0.97 * count for category, count in everything.items())
    assert kept.total() >= 0.99 * everything.total()
    assert tally["labeller.sentences"] < 0.4 * len(sentences)


@pytest.mark.parametrize("count", [40, 150, 1000])
def test_a_threshold_holds_its_budget_on_new_findings(count):
    random = np.random.default_rng(0)
    lost = [conformal_bound(random.random(count), 0.01) for _ in range(2000)]  # scores are uniform
    assert 0.001 < np.mean(lost) <= 0.0105


def test_a_cascade_can_be_calibrated_anew(sdoh, tiny_cascade, notes, tmp_path):
    arguments = ["--labeller", tiny_cascade, "--notes", notes, notes, "--max-sentences", 1000, "--budget", 0.05]
    status, printed, _ = sdoh("cascade", *arguments, "-o", tmp_path / "new")
    assert (status, "the budget is no guarantee" in printed) == (0, True)
    model = sdoh_ray.load(tmp_path / "new")
    assert (list(model.gates), model.budget) == (["screen", "gate"], 0.05)


def test_too_few_notes_are_an_error_and_leave_nothing(sdoh, tiny, tmp_path):
    (tmp_path / "one.txt").write_text("")
    status, _, error = sdoh("cascade", "--labeller", tiny, "--notes", tmp_path / "one.txt", "-o", tmp_path / "new")
    assert status == 2
    assert "too few" in error
    assert [path.name for path in tmp_path.iterdir()] == ["one.txt"]


def audited(loss, seed, blocks=40, size=20_000):
    """The audit of a simulated run, and the share that its gate really lost."""
    random, tally, lost = np.random.default_rng(seed), Tally(), 0
    for _ in range(blocks):
        margins = random.normal(-2.5, 2, size)
        has_finding = random.random(size) < np.where(margins >= 0, 0.2, loss * np.exp(np.minimum(margins, 0)))
        weights = audit.sample(pa.table({"end": random.integers(9999, size=size)}), margins, tally)
        audit.count(weights[weights > 0], has_finding[weights > 0], tally)
        tally["findings"] += has_finding[margins >= 0].sum()
        lost += has_finding[margins < 0].sum()
    return audit.estimate(tally, budget=0.01), lost / (lost + tally["findings"])


def test_the_audits_interval_covers_the_true_loss():
    runs = [audited(0.03, seed) for seed in range(20)]
    assert sum(found["low"] <= true <= found["high"] for found, true in runs) >= 18
    assert np.mean([found["lost"] for found, _ in runs]) == pytest.approx(runs[0][1], rel=0.15)
    assert {found["verdict"] for found, _ in runs} == {"exceeded"}


def test_the_audit_raises_no_false_alarm_and_knows_when_it_cannot_tell():
    assert audited(0.0005, seed=0, blocks=100)[0]["verdict"] == "not exceeded"
    assert audited(0.0005, seed=0, blocks=1)[0]["verdict"] == "too small to tell"


@pytest.mark.parametrize("overconfidence, temperature", [(0.5, 1), (1, 1), (2, 2)])
def test_the_temperature_undoes_overconfidence_and_never_adds_any(overconfidence, temperature):
    random = np.random.default_rng(0)
    logits = random.normal(0, 3, (5000, 2))
    truth = random.random(logits.shape) < sigmoid(logits)
    assert best_temperature(truth, logits * overconfidence) == pytest.approx(temperature, abs=0.11)


def test_a_saved_model_has_its_temperature_in_its_weights(labelled, tmp_path, monkeypatch):
    logits = []
    for temperature in (1.0, 2.0):
        monkeypatch.setattr("sdoh_ray.training.loop.best_temperature", lambda *_, given=temperature: given)
        model = train_here(tmp_path / str(temperature), labelled, "tiny", "epochs=1")
        scores = sdoh_ray.load(model, precise=True).labeller.scores(pa.array(["She is homeless."]))
        logits.append(np.log(scores / (1 - scores)))
    np.testing.assert_allclose(logits[0], 2 * logits[1], atol=1e-3)
