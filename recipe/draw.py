"""Draw one round's training rows, most often from what the last round's model finds hard.

python recipe/draw.py WORK_FOLDER ROUND ROWS UNTAGGED_WEIGHT
"""

import sys
import zlib
from pathlib import Path
from random import Random

import numpy as np
import pyarrow as pa
from prepare import write
from vary import is_clause, vary

import sdoh_ray
from sdoh_ray.cascade import score_once
from sdoh_ray.data.labelled import Example, read_examples, targets
from sdoh_ray.training.calibration import WRITTEN

UNVARIED = 0.25


def weighted_examples(work: Path) -> dict[Example, float]:
    """The notes' labelled sentences are few and count most. Their unread ones are many, and taken as untagged."""
    files = {work / "unread.csv": 0.4, WRITTEN: 1, work / "iteration_1.csv": 3, work / "read.csv": 4}
    by_text = {e.text: (e, weight) for path, weight in files.items() for e in read_examples([str(path)])[0]}
    return dict(by_text.values())


def is_validation(example: Example) -> bool:
    """A fortieth of the notes and of the other sentences, in every round."""
    return zlib.crc32(f"validation {example.group or example.text}".encode()) % 40 == 0


def difficulty(examples: list[Example], model: Path) -> np.ndarray:
    """The cube root of the worst error, so that a miss is drawn only about five times as often as an easy row."""
    labeller = sdoh_ray.load(model).labeller
    scores = score_once(labeller, pa.array([example.text for example in examples]))
    return np.cbrt(np.nanmax(np.abs(scores - targets(examples, labeller.labels)), axis=1))


def main(work: Path, number: int, count: int, untagged_weight: float) -> None:
    chance = Random(number)
    weighted = weighted_examples(work)
    validation = [example for example in weighted if is_validation(example)]
    examples = [example for example in weighted if not is_validation(example)]
    weights = np.array([weighted[e] * (1 if e.tags else untagged_weight) for e in examples])
    pairs = [(example.text, ",".join(example.tags)) for example in examples]
    clauses = [pair for pair in pairs if is_clause(pair[0])]
    if number > 1:
        weights *= difficulty(examples, work / f"model-{number - 1}")

    # Evenly spaced draws give each row its share, where random ones would miss many.
    drawn = np.searchsorted(np.cumsum(weights), (np.arange(count) + chance.random()) * weights.sum() / count)
    rows = [(example.text, ",".join(example.tags)) for example in validation]
    rows += [pairs[i] if chance.random() < UNVARIED else vary(*pairs[i], clauses, chance) for i in drawn]

    folder = work / f"round-{number}"
    folder.mkdir(exist_ok=True)
    write(folder / "rows.csv", [("", *row) for row in rows])
    parts = {"validation": range(len(validation)), "train": range(len(validation), len(rows)), "test": ()}
    for part, numbers in parts.items():
        (folder / f"{part}.txt").write_text("".join(f"{row}\n" for row in numbers))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
