"""Featurizing on Ray Data beside plain `nlp.pipe`: python benchmarks/featurize.py [SENTENCES]

Both run en_core_web_sm on the same distinct sentences.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import spacy

import sdoh_ray
from sdoh_ray.cli import display
from sdoh_ray.data.labelled import read_examples
from sdoh_ray.features.featurize import featurize
from sdoh_ray.ray_cluster import Capacity, connect
from sdoh_ray.storage import locate

NAMES = ["pos", "dep", "ent"]


def main(count: int = 8000) -> None:
    examples, _ = read_examples([str(Path(sdoh_ray.__file__).parent / "written")])
    texts = list(dict.fromkeys(example.text for example in examples))[:count]
    timings = {}  # sentences and seconds
    arrivals = []

    def on_progress(key: str, done: int, total: int) -> None:
        arrivals.append((done, time.perf_counter()))

    nlp = spacy.load("en_core_web_sm")
    started = time.perf_counter()
    tags = [[token.pos_ for token in doc] for doc in nlp.pipe(texts)]
    timings["nlp.pipe, one process, once loaded"] = len(texts), time.perf_counter() - started

    with tempfile.TemporaryDirectory() as folder, connect():
        cores = int(Capacity.of_cluster().now("CPU"))
        for name in (f"featurize, {cores} cores, with its actors' start", "featurize, from the cache"):
            started = time.perf_counter()
            features = featurize(texts, NAMES, {}, locate(folder), on_progress)
            timings[name] = len(texts), time.perf_counter() - started
    if len(arrivals) > cores:
        (done, warm), (total, ended) = arrivals[cores - 1], arrivals[-1]
        timings[f"featurize, {cores} cores, after each one's first block"] = total - done, ended - warm

    ours = [[mark["label"] for mark in row] for row in features.marks["pos"]]
    same = sum(a == b for a, b in zip(ours, tags, strict=True))
    display.say(f"{len(texts):,} sentences, {same:,} of them tagged alike by both\n")
    display.table(
        ["way", "seconds", "sentences/s"],
        [[name, f"{taken:.1f}", f"{done / taken:,.0f}"] for name, (done, taken) in timings.items()],
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
