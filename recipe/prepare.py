"""Write the starter model's labelled sentences and test files from the public data and our labels.

python recipe/prepare.py NOTES_FOLDER WORK_FOLDER
"""

import csv
import random
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from sdoh_ray.data.files import find_sources
from sdoh_ray.data.labelled import UNSURE
from sdoh_ray.data.notes import Reading, read_notes
from sdoh_ray.sentences import split

HERE = Path(__file__).parent

Row = tuple[str, str, str | None]  # note_id, sentence, tags; None where no label touches the sentence


def is_test(note_id: str) -> bool:
    """A fifth of the notes, which were read in full and which nothing trains or calibrates on."""
    return zlib.crc32(note_id.encode()) % 5 == 0


def notes_in(path: Path) -> dict[str, str]:
    tables = read_notes(find_sources([str(path)]), Reading())
    return {note["note_id"]: note["text"] for table in tables for note in table.to_pylist()}


def sentences(notes: dict[str, str], *label_files: str) -> Iterator[Row]:
    """Every sentence, with the tags of the labelled spans that overlap it. A row for just that sentence overrules."""
    spans = defaultdict(list)
    for name in label_files:
        with (HERE / name).open(newline="") as file:
            for row in csv.DictReader(file):
                spans[row["note_id"]].append((int(row["start"]), int(row["end"]), row["tags"]))
    for note_id, text in notes.items():
        found = split(text)
        for start, end in found:
            touching = [(a, b, tags) for a, b, tags in spans[note_id] if a < end and b > start]
            touching = [span for span in touching if span[:2] == (start, end)][-1:] or touching
            tags = {tag for _, _, given in touching for tag in given.split(",") if tag}
            # Tags on a span of several sentences do not say which of them they are for.
            if any(given and sum(c < b and d > a for c, d in found) > 1 for a, b, given in touching):
                tags = {UNSURE}
            yield note_id, " ".join(text[start:end].split()), ",".join(sorted(tags)) if touching else None


def iteration_1(path: Path) -> Iterator[Row]:
    """Guevara et al.'s first batch, with our tags. Where ours is too close to call, its own category decides."""
    with path.open(newline="", encoding="utf-8") as theirs, (HERE / "iteration_1_labels.csv").open(newline="") as ours:
        for given, read in zip(csv.DictReader(theirs), csv.DictReader(ours), strict=True):
            if read["tags"] != UNSURE:
                yield "", given["text"], read["tags"]
            elif given["label"] != "PARENT":  # which it gives more freely than we do
                yield "", given["text"], given["label"].lower()


def write(path: Path, rows: Iterable[Row]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("note_id", "text", "tags"), *rows])


def main(folder: Path, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    notes = notes_in(folder / "notes.parquet")
    test = {note_id: text for note_id, text in notes.items() if is_test(note_id)}
    train = {note_id: text for note_id, text in notes.items() if not is_test(note_id)}
    for name, part in (("train", train), ("test", test)):
        pq.write_table(pa.table({"note_id": list(part), "text": list(part.values())}), work / f"{name}_notes.parquet")

    rows = list(sentences(train, "note_labels.csv", "mined_labels.csv"))
    read, unread = [row for row in rows if row[2] is not None], [row for row in rows if row[2] is None]
    write(work / "read.csv", read)
    write(work / "unread.csv", unread)
    write(work / "iteration_1.csv", iteration_1(folder / "guevara" / "Iteration_1.csv"))
    # These two are for experiments. Guevara's 480 sentences all have tags, so the paper joins untagged ones to them.
    negatives = random.Random(0).sample(unread, 4000)
    write(work / "note_sentences.csv", read + negatives)
    write(work / "untagged.csv", negatives[:480])

    write(work / "real_test.csv", sentences(test, "test_labels.csv"))
    write(
        work / "written_test.csv",
        sentences(notes_in(HERE / "written_test_notes.jsonl"), "written_test_labels.csv"),
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
