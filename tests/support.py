"""Invented data, and ways to run the product."""

import csv
import ipaddress
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

SDOH = [sys.executable, "-m", "sdoh_ray"]

FACTS = {
    "employment_employed": ["works as a welder", "has a job at the mill"],
    "employment_unemployed": ["is unemployed", "was laid off"],
    "housing_undomiciled": ["is homeless", "sleeps at a shelter"],
    "parent": ["has a toddler", "is raising an infant"],
    "relationship_married": ["is married", "came with a spouse"],
    "relationship_widowed": ["is widowed", "is a widow"],
    "support_plus": ["has supportive friends", "gets help from neighbours"],
    "support_minus": ["lives alone", "is lonely and isolated"],
    "transportation_resource": ["has no ride to clinic", "cannot pay the bus fare"],
}
MEDICAL = [
    "has a cough",
    "is febrile",
    "takes aspirin",
    "has no rash",
    "was given fluids",
    "is stable",
    "has knee pain",
]
SUBJECTS = ["She", "He", "The patient", "Pt", "This woman", "This man"]
ENDINGS = ["", " today", " at present", " per the chart", " as before", " by report", " again", " this week"]


def sentence(chance, positive):
    """A sentence and its tags."""
    tags = chance.sample(list(FACTS), 1) if positive else []
    parts = [chance.choice(FACTS[tag]) for tag in tags] or [chance.choice(MEDICAL)]
    parts += chance.sample(MEDICAL, chance.randrange(2))
    chance.shuffle(parts)
    return f"{chance.choice(SUBJECTS)} {' and '.join(parts)}{chance.choice(ENDINGS)}.", ",".join(tags)


def labelled_rows(count, seed=0):
    chance = random.Random(seed)
    return [dict(zip(("text", "tags"), sentence(chance, i % 3 > 0), strict=True)) for i in range(count)]


def few_tag_rows(count, seed=0):
    """Rows of three tags, and some of none: few enough for a tiny LLM to learn to write."""
    rows = labelled_rows(count, seed)
    tagged = [row for row in rows if row["tags"] in ("relationship_widowed", "housing_undomiciled", "parent")]
    return tagged + [row for row in rows if not row["tags"]][: len(tagged) // 3]


def note_rows(count, seed=1, sentences=8):
    chance = random.Random(seed)
    return [
        {
            "note_id": f"{number:04}",
            "patient_id": f"{number // 3:03}",
            "date": f"2024-01-{number % 28 + 1:02}",
            "text": " ".join(sentence(chance, chance.random() < 0.2)[0] for _ in range(sentences)),
        }
        for number in range(count)
    ]


def outside_data(name):
    """A file of the data sets that may not be committed. Without it, the test is skipped."""
    path = Path(os.environ.get("SDOH_DATA") or Path(__file__).parents[2] / "shared" / "data", name)
    if not path.exists():
        pytest.skip(f"needs {name}; set SDOH_DATA to the folder of outside data")
    return path


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_rows(folder, *columns):
    """A Parquet folder's rows in a fixed order: as tuples of `columns`, or else as dicts."""
    rows = sorted(pq.read_table(folder).to_pylist(), key=repr)
    return [tuple(row[name] for name in columns) for row in rows] if columns else rows


def job_for(data, preset, *overrides):
    from sdoh_ray.data.labelled import read_examples
    from sdoh_ray.data.splits import Split
    from sdoh_ray.training.job import Job
    from sdoh_ray.training.settings import load_settings

    settings = load_settings(preset, overrides)
    examples, labels = read_examples([str(data)], settings.labels)
    return Job.plan(settings, labels, Split.stratified(examples, labels, settings.split, settings.seed))


def train_here(folder, data, preset, *overrides):
    """Train in this process, without Ray."""
    from sdoh_ray.training.loop import fit

    fit(job_for(data, preset, *overrides), folder)
    return folder


def run(*arguments, status=0, **options):
    """Run a command in a process of its own, as whatever starts Ray should."""
    done = subprocess.run([*SDOH, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def wait_for(condition, seconds=180):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def kill_tree(process):
    """Kill a `psutil.Popen` and all that it started, as a power cut would."""
    family = [process, *process.children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def listeners_until_it_ends(process):
    """The addresses that a `psutil.Popen` and its children listen on."""
    addresses = set()
    while process.poll() is None:
        with suppress(psutil.Error):
            family = {process.pid, *(child.pid for child in process.children(recursive=True))}
            addresses |= {c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN" and c.pid in family}
        time.sleep(0.5)
    return addresses


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def committed_checkpoint(folder):
    """The checkpoint below a folder that Ray Train would resume from, if there is one yet."""
    for snapshot in folder.glob("*.checkpoints/*/checkpoint_manager_snapshot.json"):
        listed = snapshot.read_text()
        return next((path for path in snapshot.parent.glob("checkpoint_2*") if path.name in listed), None)
