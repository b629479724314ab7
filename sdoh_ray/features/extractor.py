"""What the extractors share: a resource on disk, known by its content."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from sdoh_ray.errors import UserError

_CODE_VERSION = 1  # raise it when an extractor's output changes

# One sentence's marks: each gives a label to the characters `start:end`.
MARKS = pa.list_(pa.struct({"start": pa.int32(), "end": pa.int32(), "label": pa.string()}))

_REMEDIES = {
    "spacy": "Run `python -m spacy download en_core_web_sm`, or set the resource spacy to another pipeline",
    "medent": "Install scispacy and a pipeline from https://allenai.github.io/scispacy in an environment of "
    "their own, and set the resources medent (the pipeline) and medent_python (that environment's python)",
    "toksdoh": "Set the resource toksdoh to a spaCy pipeline that marks SDoH spans, such as one from "
    "https://github.com/BCHSI/social-determinants-of-health-clbp",
    "cui": "Set the resource cui to a MedCAT model pack. MedCAT's makers give theirs to holders of a UMLS licence",
    "cui_model": "Set the resource cui_model to a sentence-transformers model's folder or hub name",
}


@dataclass(frozen=True)
class Resource:
    """A pipeline, model pack or embedding model."""

    key: str
    name: str
    python: str | None = None  # another interpreter, in which a pipeline runs
    digest: str | None = None  # what its content must be, once a model or a cache relies on it

    def unusable(self, why: str) -> UserError:
        return UserError(f"The resource {self.key} {why}. {_REMEDIES[self.key]} (see docs/features.md).")


class Extractor(ABC):
    """Turns texts into columns. Making one finds its resource; large ones load on first use."""

    resource: Resource
    path: Path
    library: str  # the version of what runs the resource

    @abstractmethod
    def __call__(self, texts: Sequence[str]) -> pa.Table:
        """A row per text."""

    def files(self) -> list[Path]:
        """The files that decide its output."""
        if self.path.is_file():
            return [self.path]
        return sorted(
            path
            for path in self.path.rglob("*")
            if path.is_file()
            and not any(part.startswith((".", "__pycache__")) for part in path.relative_to(self.path).parts)
        )

    @cached_property
    def digest(self) -> str:
        """The same wherever the resource is copied."""
        digest = hashlib.sha256()
        for path in self.files():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:16]

    @property
    def version(self) -> str:
        return hashlib.sha256(f"{_CODE_VERSION} {self.library} {self.digest}".encode()).hexdigest()[:16]
