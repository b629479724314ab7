"""`sdoh score` and `score_dataset` on Ray Data: kills, small machines and privacy."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import (
    SDOH,
    is_loopback,
    kill_tree,
    labelled_rows,
    listeners_until_it_ends,
    note_rows,
    read_rows,
    run,
    wait_for,
    write_csv,
)

# Python runs this in every process of the run. It logs each address that one looks up or connects to.
WATCHER = """
import os, sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        address = arguments[1] if event in ("socket.connect", "socket.sendto") else arguments
        if isinstance(address, tuple) and address[0]:
            with open(os.environ["CONTACTS"], "a") as log:
                print(address[0], file=log)
sys.addaudithook(watch)
"""


@pytest.fixture(scope="module")
def many_notes(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("many") / "notes.csv", note_rows(3000, sentences=150))


@pytest.fixture(scope="module")
def unbroken(many_notes, tiny_cascade, tmp_path_factory):
    """A whole run on Ray, with what it printed, listened on, contacted and logged."""
    folder = tmp_path_factory.mktemp("unbroken")
    (folder / "sitecustomize.py").write_text(WATCHER)
    with tempfile.TemporaryDirectory() as logs:  # short, since Ray puts sockets there
        watching = {"PYTHONPATH": str(folder), "CONTACTS": str(folder / "contacts"), "RAY_TMPDIR": logs}
        command = [*SDOH, "score", many_notes, "--model", tiny_cascade, "-o", folder / "out"]
        process = psutil.Popen(command, env=os.environ | watching, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        listening = listeners_until_it_ends(process)
        logged = b"".join(path.read_bytes() for path in Path(logs).rglob("*") if path.is_file())
    assert process.returncode == 0
    return folder, process.stdout.read().decode(), listening, logged


def test_a_local_run_is_private_and_quiet(unbroken):
    folder, printed, listening, logged = unbroken
    assert listening
    assert all(map(is_loopback, listening))
    assert all(host == "localhost" or is_loopback(host) for host in (folder / "contacts").read_text().split())
    assert b"Scorer" in logged
    assert b"homeless" not in logged
    assert "homeless" not in printed
    assert not any(word in printed for word in ("INFO", "WARNING", "pid=", "Ray", ".cc:"))


def test_kills_at_several_moments_lose_and_double_nothing(unbroken, many_notes, tiny_cascade, tmp_path):
    out = tmp_path / "out"
    command = [*SDOH, "score", many_notes, "--model", tiny_cascade, "-o", out]

    def records():
        return len(list(out.glob("state/*.json")))

    for moment in (1, 3):  # before any notes are committed, and after some are
        process = psutil.Popen(command)
        wait_for(lambda moment=moment: records() >= moment)
        kill_tree(process)
        assert not (out / "run.json").exists()

    process = psutil.Popen(command)
    actor = wait_for(lambda: next((p for p in process.children(recursive=True) if is_scoring(p)), None))
    actor.kill()
    assert process.wait() == 0
    for table in ("findings", "notes"):
        assert read_rows(out / table) == read_rows(unbroken[0] / "out" / table)
    assert json.loads((out / "run.json").read_text())["stages"]["split"]["sentences"] == 3000 * 150


def is_scoring(process):
    with suppress(psutil.Error):
        title = " ".join(process.cmdline())
        return "Scorer" in title and ".submit" in title


def test_an_llm_has_its_own_pool_even_on_one_core(sdoh, two_step, notes, tmp_path):
    one_core = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}
    run("score", notes, "--model", two_step, "-o", tmp_path / "ray", "--address", "local", env=one_core)
    sdoh("score", notes, "--model", two_step, "-o", tmp_path / "here")
    on_ray, here = (read_rows(tmp_path / name / "findings", "note_id", "start", "category") for name in ("ray", "here"))
    assert len(here) > 100
    assert on_ray == here


def test_score_dataset(sdoh, tiny_cascade, notes, tmp_path):
    sdoh("score", notes, "--model", tiny_cascade, "-o", tmp_path / "out")
    pq.write_table(pa.Table.from_pylist(note_rows(120)), tmp_path / "notes.parquet")
    script = """if True:
        import sys, sdoh_ray
        with sdoh_ray.connect():
            import ray
            sdoh_ray.score_dataset(ray.data.read_parquet("notes.parquet"), model=sys.argv[1]).write_parquet("found")

            whole = ray.data.from_items([{"note_id": "1", "text": sys.argv[2]}])
            model = sdoh_ray.load(sys.argv[1], precise=True)
            found = sdoh_ray.score_dataset(whole, model, sentences=True).take_all()
            [wanted] = model.classify([sys.argv[2]])
            assert wanted and [(f["sentence"], f["score"]) for f in found] == [(f.sentence, f.score) for f in wanted]
            try:
                sdoh_ray.score_dataset(ray.data.from_items([{"note_id": "1", "body": "a"}]), model).count()
            except sdoh_ray.UserError as error:
                print(error)
    """
    two = " ".join([row["text"] for row in labelled_rows(20) if row["tags"]][:2])
    command = [sys.executable, "-c", script, tiny_cascade, two]
    assert "no column" in subprocess.check_output(command, cwd=tmp_path, text=True, timeout=300)
    assert read_rows(tmp_path / "found") == read_rows(tmp_path / "out" / "findings")
