"""A training job: all that a worker needs to train one model."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PurePosixPath

from sdoh_ray.data.splits import Split
from sdoh_ray.errors import UserError
from sdoh_ray.labels import BINARY, LabelSet
from sdoh_ray.loading import load
from sdoh_ray.models.encoder import Annotate, Encoder, EncoderConfig, FeatureConfig, FeatureSpan
from sdoh_ray.models.folder import TOKENIZER, WEIGHTS, write_card
from sdoh_ray.models.hub import Pretrained
from sdoh_ray.storage import locate
from sdoh_ray.training.settings import EncoderSettings, Settings


@dataclass(frozen=True)
class EncoderStart:
    """A trained encoder to go on from. It travels with the job, since workers may not see its folder."""

    config: EncoderConfig
    tokenizer: str = field(repr=False)
    weights: bytes = field(repr=False)

    @classmethod
    def read(cls, encoder: Encoder) -> "EncoderStart":
        if encoder.config.features:
            raise UserError("A model with features cannot be trained further. Leave out start_from.")
        folder = encoder.folder
        return cls(encoder.config, (folder / TOKENIZER).read_text("utf-8"), (folder / WEIGHTS).read_bytes())


@dataclass(frozen=True)
class Job:
    settings: Settings
    labels: LabelSet
    base: Pretrained | None
    split: Split
    features: list[FeatureConfig] = field(default_factory=list)
    start: EncoderStart | None = None
    spans: dict[str, list[FeatureSpan]] = field(default_factory=dict)

    @classmethod
    def plan(cls, settings: Settings, labels: LabelSet, split: Split) -> "Job":
        tags = {tag for example in split.train for tag in example.tags}
        if not (tags and split.validation):
            raise UserError("Training needs sentences with tags, and some for validation. Add more data.")
        if settings.positives_only:
            train, validation = ([e for e in part if e.tags] for part in (split.train, split.validation))
            split = Split(train, validation or split.validation, split.test)
        if isinstance(settings, EncoderSettings) and settings.start_from:
            earlier = load(settings.start_from).labeller
            if not isinstance(earlier, Encoder) or not (earlier.labels == BINARY or tags <= set(earlier.labels.tags)):
                raise UserError(f"{settings.start_from} is not an encoder with all these tags. Leave out start_from.")
            return cls(settings, earlier.labels, earlier.config.base, split, start=EncoderStart.read(earlier))
        is_binary = isinstance(settings, EncoderSettings) and settings.binary
        base = Pretrained.pin(settings.base) if settings.base else None
        return cls(settings, BINARY if is_binary else labels.seen_in(tags), base, split)

    @property
    def annotate(self) -> Annotate | None:
        return (lambda texts: [self.spans[text] for text in texts]) if self.features else None

    @property
    def template(self) -> bytes:
        """The content of the user's own prompt file, if there is one."""
        name = getattr(self.settings, "template", None)
        return locate(name).read_bytes() if name and locate(name).is_file() else b""

    def key(self, workers: int) -> str:
        """Equal for two jobs only if one may resume from the other's checkpoints."""
        weights = self.start and zlib.crc32(self.start.weights)
        rows = [
            [(example.text, example.tags, example.adverse) for example in part] for part in self.split.parts.values()
        ]
        identity = repr((self.settings, self.base, self.features, weights, rows, workers))
        return hashlib.sha256(identity.encode() + self.template).hexdigest()[:12]

    def write_card(self, folder: Path, title: str, best: dict) -> None:
        counts = Counter(tag for example in self.split.train for tag in example.tags)
        files = sorted({PurePosixPath(example.source).name for example in self.split.train})
        settings = self.settings.model_dump(
            exclude={"about", "labels", "resources", "feature_cache", "start_from", "template"}
        )
        write_card(
            folder,
            title,
            {
                "About": self.settings.about,
                "Data": f"{len(self.split.train):,} training and {len(self.split.validation):,} "
                f"validation sentences from "
                f"{', '.join(files)}.\n\n| tag | training sentences |\n|---|---|\n"
                + "\n".join(f"| {tag} | {count} |" for tag, count in sorted(counts.items())),
                "Training": f"Epoch {best['epoch']} was kept, with a validation loss of "
                f"{best['validation_loss']:.4f}.\n\n"
                + "\n".join(f"    {key}: {value}" for key, value in settings.items()),
            },
        )


def check_features(jobs: Iterable[Job]) -> None:
    """Stop before Ray starts if a feature is unknown, or lacks its resource."""
    if names := _feature_names(jobs := list(jobs)):
        from sdoh_ray.features.featurize import check

        check(names, getattr(jobs[0].settings, "resources", {}))


def with_features(jobs: list[Job]) -> list[Job]:
    """The jobs with their features, computed once for all of them."""
    settings, names = jobs[0].settings, _feature_names(jobs)
    if not (names and isinstance(settings, EncoderSettings)):
        return jobs
    from sdoh_ray.features.featurize import featurize

    texts = sorted({example.text for job in jobs for part in job.split.parts.values() for example in part})
    folder = locate(settings.feature_cache) if settings.feature_cache else None
    select = cache(featurize(texts, names, settings.resources, folder).select)
    selected = [select(tuple(_feature_names([job]))) for job in jobs]
    return [replace(job, features=features, spans=spans) for job, (features, spans) in zip(jobs, selected, strict=True)]


def _feature_names(jobs: list[Job]) -> list[str]:
    encoders = [job.settings for job in jobs if isinstance(job.settings, EncoderSettings)]
    return list(dict.fromkeys(name for settings in encoders for name in settings.features))
