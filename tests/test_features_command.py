"""What `sdoh featurize` does without spaCy or Ray."""

import sys

import pyarrow as pa
import pytest
from upath import UPath

from sdoh_ray.features.cache import KEY, Cache, hashes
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


def test_the_cache_holds_only_the_wanted_rows_of_its_files(tmp_path):
    for texts in (["a", "bb"], ["ccc"], ["dddd", "a"]):
        Cache(UPath(tmp_path), texts).add(pa.table({KEY: hashes(texts), "length": list(map(len, texts))}))
    assert Cache(UPath(tmp_path), ["new", "ccc"]).missing() == ["new"]
    cache = Cache(UPath(tmp_path), ["dddd", "a"])
    assert cache.table()["length"].to_pylist() == [4, 1]
    assert sum(map(len, cache.parts)) == 3


def test_no_features_need_no_extra():
    assert featurize(["Pt has no car."], [], {}).select([]) == ([], {})
