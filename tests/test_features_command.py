"""What `sdoh featurize` does without spaCy or Ray."""

import sys

import pytest

from sdoh_ray.features.featurize import featurize


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--features", "pos,lemma"], "no feature 'lemma'"),
        (["--features", "cui"], "cui is not set"),
        (["--features", "pos", "--resource", "cui"], "Write KEY=VALUE"),
        (["--features", "pos"], 'pip install ".[spacy]"'),
        (["--features", "cui", "--resource", "cui=pack.zip"], 'pip install ".[medcat]"'),
    ],
)
def test_mistakes_stop_it_before_any_work(options, message, sdoh, labelled, tmp_path, monkeypatch):
    for module in ("spacy", "medcat"):
        monkeypatch.setitem(sys.modules, module, None)
    status, _, errors = sdoh("featurize", labelled, "-o", tmp_path / "out", *options)
    assert status == 2 and message in errors
    assert not (tmp_path / "out").exists()


def test_no_features_need_no_extra():
    assert featurize(["Pt has no car."], [], {}).select([]) == ([], {})
