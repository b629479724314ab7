"""Split labelled sentences by iterative stratification, keeping what is related on one side."""

from collections.abc import Sequence

import numpy as np
from iterstrat.ml_stratifiers import IterativeStratification
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from sdoh_ray.data.labelled import Example, category_matrix
from sdoh_ray.errors import UserError
from sdoh_ray.labels import LabelSet

LEFT_OUT = -1


def stratify(examples: Sequence[Example], labels: LabelSet, shares: Sequence[float], seed: int) -> np.ndarray:
    """The part, from 0, that each example falls in. Equal texts share one, as do a patient's sentences.

    Stock phrases can chain most patients together. Then each patient is kept whole, and a text that
    would stand in a second part is `LEFT_OUT` there.
    """
    texts = _codes([example.text.casefold() for example in examples])
    owners = _codes([example.group or f"text={text}" for example, text in zip(examples, texts, strict=True)])
    links = coo_array((np.ones(len(texts)), (owners, texts + len(texts))), shape=(2 * len(texts),) * 2)
    groups = _codes(connected_components(links, directed=False)[1][owners].tolist())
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


def _codes(values: list) -> np.ndarray:
    codes: dict[object, int] = {}
    return np.array([codes.setdefault(value, len(codes)) for value in values])
