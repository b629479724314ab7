"""Seconds to score small and large inputs through each interface, beside the bare steps in a warm process.

    python benchmarks/interfaces.py WORK [JOBS_URL]

WORK is the folder that recipe/prepare.py wrote; the inputs are made from its test notes. JOBS_URL is the
jobs API of a Ray head on this machine, and adds a column for submitted jobs.
"""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from urllib.request import Request, urlopen

import pyarrow as pa
import pyarrow.parquet as pq
from common import ROOT, note_sentences, note_texts, row, sdoh, seconds, served

import sdoh_ray
from sdoh_ray.sentences import sentence_table
from sdoh_ray.serving.schema import MAX_NOTES

FILES = "50,000 small files"


def inputs(test_notes: Path) -> dict[str, list[str]]:
    texts, sentences = note_texts(test_notes), note_sentences(test_notes)
    dense = (ROOT / "recipe" / "written_test_notes.jsonl").read_text("utf-8").splitlines()
    return {
        "one sentence": ["Pt has no car."],
        "one note": texts[:1],
        "ten notes": texts[:10],
        "1,000 short notes": [" ".join(sentences[start : start + 8]) for start in range(0, 8000, 8)],
        "3 huge notes": ["\n\n".join(texts[part::3]) for part in range(3)],
        "70 notes dense in SDoH": [json.loads(line)["text"] for line in dense],
        FILES: [f"{number} {sentence}" for number, sentence in enumerate(islice(cycle(sentences), 50_000))],
    }


def stored(texts: list[str], as_files: bool, folder: Path) -> Path:
    folder.mkdir()
    if as_files:
        for number, text in enumerate(texts):
            (folder / f"{number}.txt").write_text(text, "utf-8")
    else:
        pq.write_table(pa.table({"note_id": range(len(texts)), "text": texts}), folder / "notes.parquet")
    return folder


def post(url: str, texts: list[str]) -> None:
    for start in range(0, len(texts), MAX_NOTES):
        body = json.dumps({"notes": [{"text": text} for text in texts[start : start + MAX_NOTES]]}).encode()
        urlopen(Request(f"{url}/v1/score", body, {"Content-Type": "application/json"})).read()


def through_dataset(texts: list[str]) -> None:
    import ray

    sdoh_ray.score_dataset(ray.data.from_arrow(pa.table({"note_id": range(len(texts)), "text": texts}))).count()


def submit(jobs: str, notes: Path) -> None:
    from ray.job_submission import JobSubmissionClient

    client = JobSubmissionClient(jobs)
    command = [sys.executable, ROOT / "jobs" / "score.py", notes, "-o", f"{notes}.job"]
    job = client.submit_job(entrypoint=shlex.join(map(str, command)))
    while not (status := client.get_job_status(job)).is_terminal():
        time.sleep(0.1)
    assert status == "SUCCEEDED", client.get_job_logs(job)


def longer_notes(model: sdoh_ray.Cascade, texts: list[str]) -> None:
    prose = "\n\n".join(texts)
    shapes = {
        "prose": prose,
        "one line with no stops": " ".join(prose.replace(".", "").replace(":", "").split()),
        "a word a line": "\n".join(f"{word}{number}" for number, word in enumerate(prose.split())),
        "one word": "".join(filter(str.isalpha, prose)),
    }
    row("a note of", "50,000 characters", "500,000", "times")
    for shape, text in shapes.items():  # the short notes are the long one's tenths, so the text is the same
        tenth = sum(seconds(partial(model.score, text[n : n + 50_000])) for n in range(0, 500_000, 50_000)) / 10
        whole = seconds(partial(model.score, text[:500_000]))
        row(shape, f"{tenth:.3f}", f"{whole:.3f}", whole / tenth)


def main(work: Path, test_notes: Path, jobs: str | None) -> None:
    given = inputs(test_notes)
    places = {name: stored(texts, name == FILES, work / str(n)) for n, (name, texts) in enumerate(given.items())}
    columns: dict[str, list[float]] = {}

    def measure(title: str, run: Callable, arguments: dict = given) -> None:
        columns[title] = [seconds(partial(run, argument)) for argument in arguments.values()]

    model = sdoh_ray.load()
    model.find(sentence_table(given["70 notes dense in SDoH"]))  # so that every runtime is loaded
    measure("bare steps", lambda texts: model.find(sentence_table(texts)))
    measure("`model.score`, a note a call", lambda texts: list(map(model.score, texts)))
    measure("`sdoh score`", lambda notes: sdoh("score", notes, "-o", f"{notes}.out"), places)
    with served("starter") as url:
        post(url, given["70 notes dense in SDoH"])
        measure("HTTP", partial(post, url))
    with sdoh_ray.connect("local"):
        measure("`score_dataset`", through_dataset)
    if jobs:
        measure("submitted job", partial(submit, jobs), places)
    row("seconds", *columns)
    for name, *times in zip(given, *columns.values(), strict=True):
        row(name, *(f"{time:#.3g}" if time < 100 else f"{time:.0f}" for time in times))

    row("command", "seconds")
    run, report = f"{places[FILES]}.out", work / "report"
    for title, command in {
        "`sdoh --help`": ["--help"],
        "`sdoh classify`, one sentence": ["classify", "Pt has no car."],
        "`sdoh score` again on 50,000 scored files": ["score", places[FILES], "-o", run],
        **{
            f"`sdoh export --to {form}` of that run": ["export", run, "--to", form, "-o", work / file]
            for form, file in (("omop", "omop.csv"), ("html", "page.html"), ("review", "review.csv"))
        },
        "`sdoh evaluate`, the test notes": ["evaluate", test_notes.with_name("real_test.csv"), "-o", report],
        "`sdoh bundle`": ["bundle", "starter", "-o", work / "bundle"],
    }.items():
        row(title, f"{sdoh(*command):.2f}")
    heavy = partial(subprocess.run, [sys.executable, "-c", "from transformers import BertModel"], check=True)
    row("importing PyTorch and Transformers", f"{seconds(heavy):.2f}")
    longer_notes(model, note_texts(test_notes))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), Path(sys.argv[1], "test_notes.parquet"), next(iter(sys.argv[2:]), None))
