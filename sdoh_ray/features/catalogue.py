"""The six features of Landes et al., Table 10: what computes each, and the columns that it fills."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sdoh_ray.errors import UserError
from sdoh_ray.features.concepts import Embedder, Linker
from sdoh_ray.features.extractor import Extractor, Resource
from sdoh_ray.features.pipelines import Tagger
from sdoh_ray.models.encoder import FeatureConfig, FeatureSpan


class Feature(NamedTuple):
    keys: tuple[str, ...]  # its resources; the first marks the text
    column: str  # of that extractor's table


FEATURES = {
    "pos": Feature(("spacy",), "pos"),
    "dep": Feature(("spacy",), "dep"),
    "ent": Feature(("spacy",), "spans"),
    "medent": Feature(("medent",), "spans"),
    "cui": Feature(("cui", "cui_model"), "spans"),
    "toksdoh": Feature(("toksdoh",), "spans"),
}
DEFAULTS = {
    "spacy": "en_core_web_sm",
    "medent": "en_ner_bionlp13cg_md",
    "medent_python": "",
    "cui": "",
    "cui_model": "pritamdeka/S-PubMedBert-MS-MARCO",
    "toksdoh": "",
    "toksdoh_python": "",
}
OTHER = "(other)"  # the column of a label that the pipeline did not declare

Marks = list[list[dict]]  # per sentence, as in `MARKS`
_ONE = np.ones(1, np.float32)


def open_extractor(resource: Resource) -> Extractor:
    if not resource.name:
        raise resource.unusable("is not set")
    kinds = {"cui": Linker, "cui_model": Embedder}
    extractor: Extractor = kinds.get(resource.key, Tagger)(resource)
    if resource.digest and extractor.digest != resource.digest:
        raise UserError(
            f"The resource {resource.key} ({resource.name}) differs from the one that the features were made "
            "with. Restore that one, use `sdoh bundle` where it still is, or train again."
        )
    return extractor


def open_extractors(names: Sequence[str], resources: Mapping[str, str]) -> dict[str, Extractor]:
    """What computes the named features, by resource key."""
    for name in names:
        if name not in FEATURES:
            raise UserError(f"There is no feature {name!r}. Choose from {', '.join(FEATURES)}.")
    for key in resources:
        if key not in DEFAULTS:
            raise UserError(f"There is no resource {key!r}. Choose from {', '.join(DEFAULTS)}.")
    given = DEFAULTS | dict(resources)
    extractors = {}
    for key in dict.fromkeys(key for name in names for key in FEATURES[name].keys):
        python = _anchored(given.get(f"{key}_python", "")) or None
        extractors[key] = open_extractor(Resource(key, _anchored(given[key]), python))
    for name in names:
        keys, column = FEATURES[name]
        if isinstance(tagger := extractors[keys[0]], Tagger) and not tagger.values[column]:
            raise tagger.resource.unusable(f"({tagger.resource.name}) has no component that marks {name}")
    return extractors


def _anchored(name: str) -> str:
    """A path from the root, so that it means the same in a worker. Links stay: a venv's python is one."""
    path = Path(name).expanduser()
    return str(path.parent.resolve() / path.name) if name and path.exists() else name


def describe(name: str, extractors: Mapping[str, Extractor]) -> FeatureConfig:
    own = [extractors[key] for key in FEATURES[name].keys]
    values = [*own[0].values[FEATURES[name].column], OTHER] if isinstance(own[0], Tagger) else []
    return FeatureConfig(
        name=name,
        resources=[extractor.resource.name for extractor in own],
        digests=[extractor.digest for extractor in own],
        python=own[0].resource.python,
        values=values,
        width=own[-1].width if isinstance(own[-1], Embedder) else len(values),
    )


def marks_of(name: str, tables: Mapping[str, pa.Table]) -> Marks:
    """A feature's part of the extractors' tables."""
    keys, column = FEATURES[name]
    return tables[keys[0]][column].to_pylist()


def labels_in(marks: Marks) -> list[str]:
    return sorted({mark["label"] for row in marks for mark in row})


def vectors_of(concepts: Sequence[str], table: pa.Table) -> dict[str, np.ndarray]:
    return dict(zip(concepts, table["vector"].to_numpy(), strict=True))


def as_spans(
    features: Sequence[FeatureConfig], marks: Mapping[str, Marks], vectors: Mapping[str, np.ndarray]
) -> list[list[FeatureSpan]]:
    """Each sentence's marks as values in the network's columns, one feature after another."""
    spans: list[list[FeatureSpan]] = [[] for _ in marks[features[0].name]]
    first = 0
    for feature in features:
        cells = {
            label: (first + _column(feature.values, label), _ONE) if feature.values else (first, vectors[label])
            for label in labels_in(marks[feature.name])
        }
        for own, row in zip(spans, marks[feature.name], strict=True):
            own += [FeatureSpan(mark["start"], mark["end"], *cells[mark["label"]]) for mark in row]
        first += feature.width
    return spans


def _column(values: list[str], label: str) -> int:
    """Lituiev et al.'s hybrid pipeline declares `Housing`, and marks `Housing: Homeless`."""
    return values.index(next(name for name in (label, label.partition(":")[0], OTHER) if name in values))
