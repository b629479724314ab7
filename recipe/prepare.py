"""Write the starter model's training and test files from the public notes and our labels.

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
from vary import vary

from sdoh_ray.data.files import find_sources
from sdoh_ray.data.labelled import UNSURE, read_examples
from sdoh_ray.data.notes import Reading, read_notes
from sdoh_ray.sentences import split

HERE = Path(__file__).parent
WRITTEN = HERE.parent / "sdoh_ray" / "written"
# Training on the other written files too gave more false alarms on real notes: see docs/starter.md.
TRAINED_ON = "contrasts dictated forms mixed shorthand social_work summaries_needs summaries_support"
UNREAD_NEGATIVES = 4000

Row = tuple[str, str, str | None]  # note_id, sentence, tags; None where no label touches the sentence


def is_test(note_id: str) -> bool:
    """A fifth of the notes, which were read in full and which nothing trains or calibrates on."""
    return zlib.crc32(note_id.encode()) % 5 == 0


def notes_in(path: Path) -> dict[str, str]:
    tables = read_notes(find_sources([str(path)]), Reading())
    return {note["note_id"]: note["text"] for table in tables for note in table.to_pylist()}


def sentences(notes: dict[str, str], *label_files: str) -> Iterator[Row]:
    """Every sentence, with the tags of the labelled spans that overlap it."""
    spans = defaultdict(list)
    for name in label_files:
        with (HERE / name).open(newline="") as file:
            for row in csv.DictReader(file):
                spans[row["note_id"]].append((int(row["start"]), int(row["end"]), row["tags"]))
    for note_id, text in notes.items():
        found = split(text)
        for start, end in found:
            touching = [(a, b, tags) for a, b, tags in spans[note_id] if a < end and b > start]
            tags = {tag for _, _, given in touching for tag in given.split(",") if tag}
            # Tags on a span of several sentences do not say which of them they are for.
            if any(given and sum(c < b and d > a for c, d in found) > 1 for a, b, given in touching):
                tags = {UNSURE}
            yield note_id, " ".join(text[start:end].split()), ",".join(sorted(tags)) if touching else None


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
    read = [row for row in rows if row[2] is not None]
    unread = random.Random(0).sample([row for row in rows if row[2] is None], UNREAD_NEGATIVES)
    write(work / "note_sentences.csv", read + unread)
    # Guevara's 480 sentences all have tags. Experiments join these to them, as the paper joins MIMIC's.
    write(work / "untagged.csv", unread[:480])
    chance = random.Random(0)
    written, _ = read_examples(str(WRITTEN / f"{name}.csv") for name in TRAINED_ON.split())
    varied = [("", vary(e.text, chance), ",".join(e.tags)) for e in written]
    write(work / "written_sentences.csv", varied)
    # A second round teaches bare statements, among a sample of the rest so that nothing is unlearned.
    short = [("", e.text, ",".join(e.tags)) for e in read_examples([str(HERE / "short_sentences.csv")])[0]]
    write(work / "second_round.csv", short * 3 + chance.sample(read + unread + varied, 4500))
    write(work / "real_test.csv", sentences(test, "test_labels.csv"))
    write(
        work / "written_test.csv",
        sentences(notes_in(HERE / "written_test_notes.jsonl"), "written_test_labels.csv"),
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
