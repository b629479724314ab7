"""Features for a model that scores: computed in its process, for the sentences that reach it, and not kept."""

import os
import shutil
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from sdoh_ray.features.catalogue import FEATURES, as_spans, labels_in, marks_of, open_extractor, vectors_of
from sdoh_ray.features.extractor import Extractor, Resource
from sdoh_ray.models.encoder import FeatureConfig, FeatureSpan
from sdoh_ray.models.folder import BUNDLED, CONFIG, damaged


class Annotator:
    def __init__(self, features: list[FeatureConfig], stage: Path) -> None:
        self.features = features
        self.stage = stage
        try:
            self.resources = {
                key: Resource(key, name, feature.python, digest)
                for feature in features
                for key, name, digest in zip(
                    FEATURES[feature.name].keys, feature.resources, feature.digests, strict=True
                )
            }
        except (KeyError, ValueError):
            raise damaged(stage / CONFIG, "has a feature that this version does not know") from None
        self.vectors: dict[str, np.ndarray] = {}  # of the concepts met so far
        self.lock = threading.Lock()  # a pipe carries one request at a time

    @cached_property
    def extractors(self) -> dict[str, Extractor]:
        return {key: open_extractor(self._here(resource)) for key, resource in self.resources.items()}

    def prepare(self) -> None:
        """Stop now if this machine lacks a resource."""
        with self.lock:
            self.extractors  # noqa: B018

    def __call__(self, sentences: Sequence[str]) -> list[list[FeatureSpan]]:
        with self.lock:
            tables = {key: run(sentences) for key, run in self.extractors.items() if key != "cui_model"}
            marks = {feature.name: marks_of(feature.name, tables) for feature in self.features}
            if new := [concept for concept in labels_in(marks.get("cui", [])) if concept not in self.vectors]:
                self.vectors |= vectors_of(new, self.extractors["cui_model"](new))
        return as_spans(self.features, marks, self.vectors)

    def bundle(self, stage: Path) -> None:
        """Copy the resources into `stage`, a copy of the model's folder. Interpreters stay where they are."""
        (stage / BUNDLED).mkdir(parents=True, exist_ok=True)
        for key, extractor in self.extractors.items():
            target = self._bundled(self.resources[key], stage)
            if target.exists():
                continue
            if extractor.path.is_dir():
                shutil.copytree(extractor.path, target, ignore=shutil.ignore_patterns(".*", "__pycache__"))
            else:
                shutil.copyfile(extractor.path, target)

    def _here(self, resource: Resource) -> Resource:
        """The resource as this machine has it."""
        if (copy := self._bundled(resource, self.stage)).exists():
            resource = replace(resource, name=str(copy.absolute()))
        return replace(resource, python=os.environ.get(f"SDOH_{resource.key.upper()}_PYTHON", resource.python))

    def _bundled(self, resource: Resource, stage: Path) -> Path:
        name = Path(resource.name).name
        # spaCy calls every pipeline that it trains `model-best`.
        namesakes = {other.name for other in self.resources.values() if Path(other.name).name == name}
        return stage / BUNDLED / (name if len(namesakes) == 1 else f"{resource.key}-{name}")
