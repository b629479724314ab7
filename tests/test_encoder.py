import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from support import job_for, labelled_rows, note_rows, train_here, write_csv
from tokenizers import Tokenizer

import sdoh_ray
from sdoh_ray.models.encoder import Head
from sdoh_ray.models.network import ConvolutionHead
from sdoh_ray.training.encoder import EncoderLearner


def tags(findings):
    return [(finding.category, finding.attribute, finding.adverse) for finding in findings]


def test_it_learns_categories_and_attributes(tiny):
    found = sdoh_ray.load(tiny).classify(["She is a widow.", "He is married.", "Pt has a toddler.", "He has a cough."])
    assert list(map(tags, found)) == [
        [("relationship", "widowed", True)],
        [("relationship", "married", False)],
        [("parent", None, True)],
        [],
    ]


def test_a_binary_model_has_one_output(tiny_gate):
    found = sdoh_ray.load(tiny_gate).classify(["She is homeless.", "He has a cough."])
    assert list(map(tags, found)) == [[("any", None, None)], []]


@pytest.mark.parametrize("shape", [Head(), Head(kernel=6, stride=2, padding=1, pooling=2)])
@pytest.mark.parametrize("length", [1, 2, 5, 8, 13])
def test_padding_does_not_move_the_head(shape, length):
    head = ConvolutionHead(8, 3, shape).eval()
    tokens = torch.randn(1, 20, 8)
    torch.testing.assert_close(head(tokens, torch.arange(20)[None] < length), head(tokens[:, :length], None))


@pytest.mark.parametrize("precise", [False, True])
def test_neighbours_do_not_move_a_score(tiny, precise):
    stage = sdoh_ray.load(tiny, precise=precise).labeller
    texts = [row["text"] for row in labelled_rows(60, seed=5)]
    alone = np.vstack([stage.scores(pa.array([text])) for text in texts])
    np.testing.assert_allclose(stage.scores(pa.array(texts)), alone, atol=1e-5)


@pytest.mark.parametrize("place", [0, 150, 300])
def test_a_fact_is_found_anywhere_in_a_long_sentence(tiny, place):
    parts = ["takes aspirin"] * 300
    parts.insert(place, "is a widow")
    assert tags(sdoh_ray.load(tiny).score("She " + " and ".join(parts))) == [("relationship", "widowed", True)]


def test_rows_with_only_categories_train_a_model_without_attributes(tmp_path):
    rows = [
        {"text": row["text"], "label": row["tags"].partition("_")[0].upper(), "adverse": row["tags"] and "adverse"}
        for row in labelled_rows(300)
    ]
    model = train_here(tmp_path / "model", write_csv(tmp_path / "guevara.csv", rows), "tiny", "epochs=8")
    assert tags(sdoh_ray.load(model).score("She is homeless.")) == [("housing", None, None)]


def test_a_label_set_of_ones_own(tmp_path):
    own = {"housing_undomiciled": "shelter_none", "parent": "children"}
    rows = [row | {"tags": own.get(row["tags"], "")} for row in labelled_rows(400)]
    (tmp_path / "labels.yaml").write_text("shelter: {none: true}\nchildren: false\n")
    data = write_csv(tmp_path / "own.csv", rows)
    model = train_here(tmp_path / "model", data, "tiny", "epochs=8", f"labels={tmp_path / 'labels.yaml'}")
    found = sdoh_ray.load(model).classify(["She is homeless.", "He has a toddler."])
    assert list(map(tags, found)) == [[("shelter", "none", True)], [("children", None, False)]]


def test_lora_over_a_hub_model_stores_only_the_adapter(tmp_path):
    data = write_csv(tmp_path / "few.csv", labelled_rows(160))
    model = train_here(tmp_path / "model", data, "gate", "epochs=3", "batch_size=8")
    assert (model / "model.safetensors").stat().st_size < 5e6
    assert {path.name for path in model.iterdir()} == {
        "README.md",
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    }
    assert list(map(len, sdoh_ray.load(model).classify(["She is homeless.", "He has a cough."]))) == [1, 0]


def test_workers_that_start_together_share_one_export(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SDOH_CACHE", str(tmp_path))
    script = (
        f"import sys, sdoh_ray; found = sdoh_ray.load({str(tiny)!r}).score('She is homeless.');"
        "print(found[0].category, 'torch' in sys.modules)"
    )
    workers = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert sorted(worker.communicate()[0] for worker in workers) == ["housing False\n"] * 2 + ["housing True\n"]


def test_repeated_sentences_are_scored_once(tiny):
    model = sdoh_ray.load(tiny)
    asked, scores = [], model.labeller.scores
    model.labeller.scores = lambda sentences: asked.append(len(sentences)) or scores(sentences)
    assert len(model.score("She is homeless. She is\nhomeless. " * 50)) == 100
    assert asked == [1]


def test_offsets_refer_to_the_text_as_given(tiny_cascade):
    text = "Jose\u0301 🙂 is stable.\r\n\r\n" + note_rows(1, sentences=40)[0]["text"]
    findings = sdoh_ray.load(tiny_cascade).score(text, note_id="7")
    assert findings
    assert all(text[f.start : f.end] == f.sentence and f.note_id == "7" for f in findings)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda model: (model / "model.safetensors").write_bytes(b"cut short"), "missing or unreadable"),
        (lambda model: (model / "tokenizer.json").unlink(), "missing or unreadable"),
        (lambda model: (model / "config.json").write_text("{"), "not a model"),
        (lambda model: (model / "config.json").write_text(json.dumps({"format_version": 99})), "Upgrade"),
        (shutil.rmtree, "no model folder"),
    ],
)
def test_an_unreadable_model_is_a_one_line_error(sdoh, tiny, tmp_path, damage, message):
    damage(shutil.copytree(tiny, tmp_path / "model"))
    status, _, error = sdoh("classify", "She is well.", "--model", tmp_path / "model")
    assert (status, error.count("\n")) == (2, 1)
    assert message in error


def test_a_ticked_box_and_an_empty_one_are_different_tokens(tmp_path):
    job = job_for(write_csv(tmp_path / "few.csv", labelled_rows(40)), "gate")
    tokenizer = Tokenizer.from_str(EncoderLearner(job, job.settings).tokenizer.to_str())
    tokens = [tokenizer.encode(f"{box} Homeless").tokens for box in ("☒", "[✓]", "[x]", "☐", "[ ]")]
    assert tokens[0] == tokens[1] == tokens[2] != tokens[3] == tokens[4]


def test_a_gate_spends_no_time_in_fp32(tiny_cascade, monkeypatch):
    monkeypatch.setattr("sdoh_ray.models.encoder.RECHECK_WITHIN", 100)
    model = sdoh_ray.load(tiny_cascade)
    model.warm_up()
    assert "plain" in vars(model.labeller.runtime)
    assert "plain" not in vars(model.gates["gate"].stage.runtime)
