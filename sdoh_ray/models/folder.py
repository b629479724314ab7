"""The model folder: a config with a format version, safetensors weights and a card."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from sdoh_ray.errors import UserError
from sdoh_ray.labels import LabelSet

FORMAT_VERSION = 1
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
TOKENIZER = "tokenizer.json"
CARD = "README.md"
SPLITS = "splits"  # the rows that it was trained, validated and left to be tested on
BUNDLED = "bundled"  # copies of what a stage would otherwise fetch

_CAUTION = "This model is not validated for clinical decisions. Check it on your own notes before you rely on it."


class Config(BaseModel, extra="forbid"):
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate(read_config(folder))
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise damaged(folder / CONFIG, f"has a bad or missing {field!r}") from None

    def write(self, folder: Path) -> None:
        (folder / CONFIG).write_text(self.model_dump_json(indent=2) + "\n", "utf-8")


class StageConfig(Config):
    labels: LabelSet
    thresholds: list[float]


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        version = int(config["format_version"])
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(
            f"{folder} is not a model: it has no readable {CONFIG} of sdoh-ray. "
            "Give `starter`, or a folder made by `sdoh train` or `sdoh cascade`."
        ) from None
    if version > FORMAT_VERSION:
        raise UserError(f"{folder} has model format {version}. Upgrade sdoh-ray to open it.")
    return config


def damaged(path: Path, how: str) -> UserError:
    return UserError(f"The model file {path} {how}. Copy the model folder again, or rebuild it.")


def check_files(folder: Path, weights: Iterable[str] = (WEIGHTS,)) -> None:
    """Catch a missing or cut-short file at once, and not later in a worker."""
    from safetensors import safe_open
    from tokenizers import Tokenizer

    for path, read in (
        *((folder / name, lambda path: safe_open(path, "numpy")) for name in weights),
        (folder / TOKENIZER, Tokenizer.from_file),
    ):
        try:
            read(str(path))
        except Exception:  # both libraries raise the bare class
            raise damaged(path, "is missing or unreadable") from None


def own_files(folder: Path) -> list[Path]:
    """The files that decide a model's answers."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and path.name != CARD
        and not any(part in (BUNDLED, SPLITS) or part.startswith(".") for part in path.relative_to(folder).parts)
    )


def fingerprint(folder: Path) -> str:
    """The same for copies and bundles of a model, and different for any other model."""
    digest = hashlib.sha256()
    for path in own_files(folder):
        with path.open("rb") as file:
            digest.update(path.relative_to(folder).as_posix().encode())
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def write_card(folder: Path, title: str, sections: dict[str, str]) -> None:
    body = "".join(f"\n## {heading}\n\n{text.strip()}\n" for heading, text in sections.items() if text)
    (folder / CARD).write_text(f"# {title}\n\n{_CAUTION}\n{body}", "utf-8")
