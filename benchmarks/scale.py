"""The rate and peak memory of `sdoh score` on a large run beside a small one, on CSV, and without Ray.

    python benchmarks/scale.py NOTES.parquet [MODEL] [SENTENCES]

The input is copies of the notes, with a different number put into every sentence so that none repeats.
"""

import csv
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import count, cycle, islice
from pathlib import Path
from unittest.mock import patch

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from common import CORES, SDOH, note_texts, row, seconds

import sdoh_ray
from sdoh_ray.batch.steps import Scorer
from sdoh_ray.data.files import find_sources
from sdoh_ray.data.notes import Reading, read_notes
from sdoh_ray.sentences import split


def altered(texts: list[str], sentences: int) -> Iterator[dict[str, str]]:
    stops = [[start + len(text[start:end].rstrip(".?!:")) for start, end in split(text)] for text in texts]
    serial = count()
    for number, (text, own) in enumerate(cycle(zip(texts, stops, strict=True))):
        if sentences <= 0:
            return
        sentences -= len(own)
        parts = [f"{text[start:stop]} {next(serial)}" for start, stop in zip([0, *own], own, strict=False)]
        yield {"note_id": str(number), "text": "".join(parts) + text[max(own, default=0) :]}


def measure(name: str, notes: Path, model: str) -> None:
    out = notes.with_name(f"{notes.name}.out")
    process, peak = psutil.Popen([*SDOH, "score", notes, "-o", out, "--model", model], stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.Error):  # shared pages are counted once
            peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)]))
        time.sleep(3)
    run = json.loads((out / "run.json").read_text())
    row(name, f"{run['sentences']:,}", run["sentences"] / run["seconds"]["scoring"], f"{peak / 2**30:.2f}")
    print(run["stages"], run["audit"], run["seconds"], file=sys.stderr)


@cache
def scorer(model: str) -> Scorer:
    return Scorer(partial(sdoh_ray.load, model))


def score_block(model: str, notes: pa.Table) -> pa.Table:
    return scorer(model)(notes)


def measure_without_ray(notes: Path, model: str) -> None:
    """The same steps on the same blocks, in a warm process per core. Nothing is written."""
    blocks = partial(read_notes, find_sources([str(notes)]), Reading())
    with patch.dict(os.environ, OMP_NUM_THREADS="1"):
        pool = multiprocessing.get_context("spawn").Pool(CORES, scorer, [model])
    with pool:
        pool.map(partial(score_block, model), list(islice(blocks(), CORES)), chunksize=1)
        scored: list[pa.Table] = []
        elapsed = seconds(lambda: scored.extend(pool.imap_unordered(partial(score_block, model), blocks())))
    sentences = sum(pa.concat_tables(scored)["sentences"].to_pylist())
    row("Parquet, in plain processes", f"{sentences:,}", sentences / elapsed, "")


def main(work: Path, notes: str, model: str = "starter", count: str = "5000000") -> None:
    texts, sentences = note_texts(Path(notes)), int(count)
    for name, size in (("small", sentences // 10), ("large", sentences)):
        pq.write_table(pa.Table.from_pylist(list(altered(texts, size))), work / f"{name}.parquet")
    with (work / "small.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("note_id", "text"), *(note.values() for note in altered(texts, sentences // 10))])
    row("input", "sentences", "sentences a second", "peak GiB")
    measure_without_ray(work / "small.parquet", model)
    for name, file in (("Parquet", "small.parquet"), ("one CSV", "small.csv"), ("Parquet", "large.parquet")):
        measure(name, work / file, model)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), *sys.argv[1:])
