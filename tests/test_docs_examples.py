"""The docs' examples run, in the order of each page, and print what the docs show."""

import re
import shlex
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import labelled_rows, note_rows, run, write_csv
from test_docs import PAGES, ROOT, blocks, commands

# These need a cluster, a gated model or files that are not ours, or never end. They are only parsed.
ELSEWHERE = re.compile(r"s3://|HEAD|SPLITS|synthetic|llama-\d+b|plandes|medent|^serve")
TINY = "--set base=null --set lora_rank=0 --set epochs=8 --set learning_rate=3e-3"
SMALLER = {
    "train": f"{TINY} --set split=[0.6,0.2,0.2]",
    "crossval": f"{TINY} --folds 2 --repeats 1",
    "ablate": f"{TINY} --seeds 1",
    "cascade": "--max-sentences 1000",
}


def test_the_readme_shows_real_output(sdoh):
    command, *output = blocks(ROOT / "README.md", "console")[0].splitlines()
    assert sdoh(*shlex.split(command)[2:])[1].splitlines() == output


def test_the_python_runs(tmp_path):
    script = "\n".join(block for page in PAGES for block in blocks(page, "python"))
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "transportation resource True" in done.stdout
    assert "'category': 'housing'" in done.stdout


@pytest.mark.engines
@pytest.mark.parametrize(
    "pages", ["README.md docs/experiments.md", "docs/scoring.md docs/exports.md", "docs/training.md docs/features.md"]
)
def test_the_commands_run(pages, tmp_path):
    write_csv(tmp_path / "labelled.csv", labelled_rows(300))
    write_csv(tmp_path / "held-out.csv", labelled_rows(60, seed=3))
    write_csv(tmp_path / "notes.csv", note_rows(120))
    pq.write_table(pa.Table.from_pylist(note_rows(120)), tmp_path / "notes.parquet")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for page in pages.split():
        runnable = [command for command in commands(ROOT / page) if not ELSEWHERE.search(shlex.join(command))]
        assert runnable
        for command in runnable:
            run(*command, *SMALLER.get(command[0], "").split(), cwd=tmp_path)
            assert "-o" not in command or (tmp_path / command[command.index("-o") + 1]).exists()
