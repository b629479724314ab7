"""Split labelled sentences by iterative stratification, keeping what is related on one side."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sdoh_ray.data.labelled import Example, category_matrix
from sdoh_ray.errors import UserError
from sdoh_ray.labels import LabelSet
from sdoh_ray.storage import locate

LEFT_OUT = -1
PARTS = ("train", "validation", "test")
DEFAULT_SHARES = (0.6, 0.2, 0.2)


def stratify(examples: Sequence[Example], labels: LabelSet, shares: Sequence[float], seed: int) -> np.ndarray:
    """The part, from 0, that each example falls in. Equal texts share one, as do a patient's sentences.

    Stock phrases can chain most patients together. Then each patient is kept whole, and a text that
    would stand in a second part is `LEFT_OUT` there.
    """
    # Imported here, because every process of a training run imports `Split`, and these take a second.
    from iterstrat.ml_stratifiers import IterativeStratification
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    texts = codes([example.text.casefold() for example in examples])
    owners = codes([example.group or f"text={text}" for example, text in zip(examples, texts, strict=True)])
    links = coo_array((np.ones(len(texts)), (owners, texts + len(texts))), shape=(2 * len(texts),) * 2)
    groups = codes(connected_components(links, directed=False)[1][owners].tolist())
    if np.bincount(groups[np.unique(texts, return_index=True)[1]]).max() > min(shares) * texts.max() / 3:
        groups = owners
    if groups.max() + 1 < len(shares):
        raise UserError(f"The data has too few distinct sentences or patients to make {len(shares)} parts.")

    present = category_matrix(examples, labels)
    group_labels = np.zeros((groups.max() + 1, present.shape[1]), bool)
    np.logical_or.at(group_labels, groups, present)
    random = np.random.RandomState(seed)
    order = random.permutation(len(group_labels))
    assigned = IterativeStratification(group_labels[order], np.array(shares), random)[np.argsort(order)]
    for part in range(len(shares)):  # a handful of groups can leave a part empty
        if part not in assigned:
            assigned[np.flatnonzero(assigned == np.bincount(assigned).argmax())[-1]] = part

    parts = assigned[groups]
    first = np.unique(texts, return_index=True)[1]
    return np.where(parts == parts[first][texts], parts, LEFT_OUT)


def codes(values: list) -> np.ndarray:
    codes: dict[object, int] = {}
    return np.array([codes.setdefault(value, len(codes)) for value in values])


@dataclass(frozen=True)
class Split:
    train: list[Example]
    validation: list[Example]
    test: list[Example]

    @classmethod
    def stratified(cls, examples: Sequence[Example], labels: LabelSet, shares: Sequence[float], seed: int) -> "Split":
        """`shares` are for training, validation and, if there is a third, testing."""
        parts = stratify(examples, labels, [share / sum(shares) for share in shares], seed)
        return cls(*([e for e, part in zip(examples, parts, strict=True) if part == n] for n in range(3)))

    @classmethod
    def read(cls, folder: str, examples: Sequence[Example]) -> "Split":
        """From `train.txt`, `validation.txt` and `test.txt`, which hold row numbers from 0."""
        by_number = {example.number: example for example in examples}
        try:
            parts = [list(map(int, (locate(folder) / f"{part}.txt").read_text().split())) for part in PARTS]
        except (OSError, ValueError):
            raise UserError(f"{folder} must hold {'.txt, '.join(PARTS)}.txt, with a row number a line.") from None
        if missing := {number for part in parts for number in part} - set(by_number):
            raise UserError(f"{folder} names row {min(missing)}, which the data lacks. Give its files, in their order.")
        return cls(*([by_number[number] for number in part] for part in parts))

    @property
    def parts(self) -> dict[str, list[Example]]:
        return dict(zip(PARTS, (self.train, self.validation, self.test), strict=True))

    @property
    def unseen(self) -> list[Example]:
        """The test rows that do not also stand word for word among the training rows."""
        trained = {example.text for example in self.train}
        return [example for example in self.test if example.text not in trained]

    def counts(self, labels: LabelSet) -> dict[str, dict[str, int]]:
        """Rows per part and category, as in the paper's Tables 7 to 9."""
        counts = {}
        for name, part in self.parts.items():
            present = category_matrix(part, labels)
            counts[name] = {"sentences": len(part), "no SDoH": int((~present.any(axis=1)).sum())}
            counts[name] |= dict(zip(labels.categories, present.sum(axis=0).tolist(), strict=True))
        return counts

    def write(self, folder: Path, labels: LabelSet) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, part in self.parts.items():
            (folder / f"{name}.txt").write_text("".join(f"{example.number}\n" for example in part))
        (folder / "counts.json").write_text(json.dumps(self.counts(labels), indent=2) + "\n")
