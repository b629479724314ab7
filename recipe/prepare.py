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
from vary import is_clause, vary

from sdoh_ray.data.files import find_sources
from sdoh_ray.data.labelled import UNSURE, read_examples
from sdoh_ray.data.notes import Reading, read_notes
from sdoh_ray.sentences import split

HERE = Path(__file__).parent
WRITTEN = HERE.parent / "sdoh_ray" / "written"
UNREAD_NEGATIVES = 30_000
REHEARSED = 9000
VALIDATION = 1500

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


def passes(labelled: list[Row], unread: list[Row], count: int, chance: random.Random) -> Iterator[Row]:
    """Unread sentences as negatives, then the labelled rows as they are, then `count - 1` new variants of each."""
    pool = chance.sample(unread, len(labelled) // 2) + [row for row in labelled if row[2]]
    clauses = [(text, tags or "") for _, text, tags in pool if is_clause(text)]
    yield from chance.sample(unread, UNREAD_NEGATIVES)
    for number in range(count):
        for note_id, text, tags in labelled:
            yield note_id, *(vary(text, tags, clauses, chance) if number else (text, tags))


def iteration_1(path: Path) -> Iterator[Row]:
    """Guevara et al.'s first batch, with our tags. Where ours is too close to call, its own category decides."""
    with path.open(newline="", encoding="utf-8") as theirs, (HERE / "iteration_1_labels.csv").open(newline="") as ours:
        for given, read in zip(csv.DictReader(theirs), csv.DictReader(ours), strict=True):
            if read["tags"] != UNSURE:
                yield "", given["text"].strip(), read["tags"]
            elif given["label"] != "PARENT":  # which it gives more freely than we do
                yield "", given["text"].strip(), given["label"].lower()


def write_rounds(work: Path, labelled: list[Row], unread: list[Row], theirs: list[Row]) -> None:
    """The validation rows are set aside first, so that no variant of one is trained on."""
    chance = random.Random(0)
    chance.shuffle(labelled)
    validation, rest = labelled[:VALIDATION], labelled[VALIDATION:]
    real = [row for row in rest if row[0]]
    tagged = [row for row in real if row[2]]  # they are few, and count twice
    rounds = [list(passes(rest + tagged, unread, count, chance)) for count in (3, 2)]
    # The last is short, and leans towards what our own written sentences are not.
    varied = [("", *vary(text, tags, [], chance)) for _, text, tags in theirs * 3 if tags]
    rounds.append(theirs + varied + real + chance.sample(rounds[1], REHEARSED))
    for number, rows in enumerate(rounds, 1):
        folder = work / f"round-{number}"
        folder.mkdir(exist_ok=True)
        write(folder / "rows.csv", validation + rows)
        for part, numbers in (
            ("validation", range(VALIDATION)),
            ("train", range(VALIDATION, VALIDATION + len(rows))),
            ("test", ()),
        ):
            (folder / f"{part}.txt").write_text("".join(f"{number}\n" for number in numbers))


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
    read, unread = [row for row in rows if row[2] not in (None, UNSURE)], [row for row in rows if row[2] is None]
    # Guevara's 480 sentences all have tags. Experiments join these to them, as the paper joins MIMIC's.
    negatives = random.Random(0).sample(unread, 4000)
    write(work / "untagged.csv", negatives[:480])
    write(work / "note_sentences.csv", read + negatives)
    written = [("", example.text, ",".join(example.tags)) for example in read_examples([str(WRITTEN)])[0]]
    write_rounds(work, read + written, unread, list(iteration_1(folder / "guevara" / "Iteration_1.csv")))
    write(work / "real_test.csv", sentences(test, "test_labels.csv"))
    write(
        work / "written_test.csv",
        sentences(notes_in(HERE / "written_test_notes.jsonl"), "written_test_labels.csv"),
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
