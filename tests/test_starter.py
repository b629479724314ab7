"""The model in the box. These tests need its encoder from the hub cache."""

import io
import json
from pathlib import Path

import pytest
from test_sentences import LAYOUTS

import sdoh_ray
from sdoh_ray.loading import STARTER
from sdoh_ray.sentences import split

WRITTEN_NOTES = Path(__file__).parent.parent / "recipe" / "written_test_notes.jsonl"


@pytest.fixture(scope="module")
def starter():
    return sdoh_ray.load("starter")


@pytest.fixture(scope="module")
def sentences():
    texts = [json.loads(line)["text"] for line in WRITTEN_NOTES.read_text("utf-8").splitlines()]
    return [text[start:end] for text in texts for start, end in split(text)]


def keys(classified):
    return {(row, f.category, f.attribute) for row, findings in enumerate(classified) for f in findings}


@pytest.mark.parametrize("case", LAYOUTS, ids=lambda case: case["kind"])
def test_layouts(starter, case):
    findings = starter.score(case["text"])
    assert {f.category for f in findings} == {wanted["category"] for wanted in case["findings"]}
    for wanted in case["findings"]:
        assert any(f.category == wanted["category"] and wanted["covers"] in f.sentence for f in findings)


def test_the_tuned_path_agrees_with_fp32(starter, sentences):
    tuned, plain = keys(starter.classify(sentences)), keys(sdoh_ray.load(precise=True).classify(sentences))
    assert len(plain) > 200
    assert len(tuned & plain) / len(tuned | plain) >= 0.99


def test_a_sentence_gets_the_same_findings_in_any_batch(starter, sentences):
    together = starter.classify(sentences)
    alone = [starter.classify([sentence])[0] for sentence in sentences]
    assert keys(alone) == keys(together)
    scores = [[finding.score for findings in run for finding in findings] for run in (alone, together)]
    assert scores[0] == pytest.approx(scores[1], abs=2e-4)


def test_it_is_small_and_its_card_is_frank():
    assert sum(path.stat().st_size for path in STARTER.rglob("*")) < 15e6
    card = (STARTER / "README.md").read_text()
    assert all(words in card for words in ("mtsamples.com", "model-labelled", "not validated for clinical decisions"))


def test_classify_reads_standard_input(sdoh, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Pt has no car.\r\n\nLungs are clear.\n")))
    status, output, _ = sdoh("classify", "--json")
    found = [[finding["category"] for finding in json.loads(line)["findings"]] for line in output.splitlines()]
    assert (status, found) == (0, [["transportation"], [], []])


@pytest.mark.parametrize("given", ["a string, not a list", [None], ["half a pair \ud83d"]])
def test_classify_refuses_what_is_not_a_list_of_text(starter, given):
    with pytest.raises(sdoh_ray.UserError):
        starter.classify(given)


def test_only_a_ticked_box_is_a_finding(starter):
    found = starter.classify(["☒ Homeless", "☐ Homeless", "☒ Lives alone", "☐ Lives alone"])
    assert [[finding.category for finding in findings] for findings in found] == [["housing"], [], ["support"], []]
