"""A bundle scores and serves on a machine that has no hub, no hub cache and no cache of ours."""

import json
import os
import shutil
from pathlib import Path

import pytest
from serving_support import COLUMNS, rows, sdoh_serve
from support import read_rows, run, write_csv
from upath import UPath

import sdoh_ray
from sdoh_ray.models.hub import Pretrained

NOTE = {"note_id": "1", "text": "Lungs are clear. She is homeless and sleeps at a shelter. She is a widow."}


@pytest.fixture
def closed(tmp_path):
    """The environment of that machine."""
    hub = tmp_path / "hub"
    return {"HF_HOME": str(hub), "HF_HUB_CACHE": str(hub), "HF_HUB_OFFLINE": "1", "SDOH_CACHE": str(tmp_path / "cache")}


@pytest.fixture
def bundled(sdoh, tmp_path):
    def make(model, name="bundle"):
        status, _, error = sdoh("bundle", model, "-o", tmp_path / "made")
        assert status == 0, error
        folder = (tmp_path / "made").rename(tmp_path / name)  # nothing in it may depend on where it was made
        assert not any(path.is_symlink() for path in folder.rglob("*"))
        assert sdoh_ray.load(folder).fingerprint == sdoh_ray.load(model).fingerprint
        return folder

    return make


def findings_here(model):
    found = sdoh_ray.load(model).score(NOTE["text"], NOTE["note_id"])
    return sorted(tuple(getattr(finding, name) for name in COLUMNS) for finding in found)


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_starter_scores_and_serves_only_when_bundled(bundled, closed, tmp_path):
    bundle, notes, env = bundled("starter"), write_csv(tmp_path / "notes.csv", [NOTE]), os.environ | closed
    assert "sdoh bundle" in run("score", notes, "-o", tmp_path / "plain", status=2, env=env).stderr

    run("score", notes, "--model", bundle, "-o", tmp_path / "out", env=env)
    expected = findings_here("starter")
    assert len(expected) >= 2
    assert sorted(read_rows(tmp_path / "out/findings", *COLUMNS)) == expected
    with sdoh_serve(bundle, **closed) as client:
        assert rows(client.score([NOTE])) == expected
    assert not list((tmp_path / "hub").rglob("*.safetensors"))


def test_a_gate_and_an_llm(two_step, bundled, closed):
    sentence = "She is homeless."
    answer = json.loads(
        run("classify", sentence, "--json", "--model", bundled(two_step), env=os.environ | closed).stdout
    )
    [expected] = sdoh_ray.load(two_step).classify([sentence])
    assert expected
    assert [(f["category"], f["score"]) for f in answer["findings"]] == [(f.category, f.score) for f in expected]


def test_a_local_base_is_copied_once_and_a_bundle_can_be_bundled(tiny, bundled, tmp_path):
    base = tmp_path / "base"
    for name in ("config.json", "model.safetensors", "pytorch_model.bin", ".git/HEAD", "original/weights.pth"):
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).write_text(name)
    model = Path(shutil.copytree(tiny, tmp_path / "model"))
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"base": Pretrained(name=str(base)).model_dump()}))

    bundle = bundled(model)
    assert files(bundle) == sorted([*files(model), "bundled/base/config.json", "bundled/base/model.safetensors"])
    shutil.rmtree(base)
    assert files(bundled(bundle, "again")) == files(bundle)


def test_a_bundle_may_go_to_a_url(tiny, sdoh):
    assert sdoh("bundle", tiny, "-o", "memory://bundles/tiny")[0] == 0
    assert sorted(path.name for path in UPath("memory://bundles/tiny").iterdir()) == files(tiny)


def test_a_bundle_changes_nothing_that_exists(tiny, sdoh, tmp_path):
    before = files(tiny)
    (tmp_path / "mine.txt").write_text("mine")
    for model, target, message in (
        (tiny, tmp_path, "already holds"),
        (tiny, tiny, "already holds"),
        (tiny, tiny / "bundle", "inside the model"),
        (tmp_path / "typo", tmp_path / "bundle", "no model folder"),
    ):
        status, _, error = sdoh("bundle", model, "-o", target)
        assert status == 2
        assert message in error
    assert (files(tiny), files(tmp_path)) == (before, ["mine.txt"])


def test_the_output_may_be_a_mount_point(sdoh, tiny, tmp_path, monkeypatch):
    volume = tmp_path / "volume"
    volume.mkdir()
    inode = volume.stat().st_ino
    monkeypatch.setattr("os.path.ismount", lambda path: str(path) == str(volume))
    assert sdoh("bundle", tiny, "-o", volume)[0] == 0
    assert volume.stat().st_ino == inode  # a mount point cannot be replaced
    assert sdoh_ray.load(volume).fingerprint == sdoh_ray.load(tiny).fingerprint
