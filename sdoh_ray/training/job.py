"""A training job: all that a worker needs to train one model."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from sdoh_ray.data.labelled import Example
from sdoh_ray.data.splits import stratify
from sdoh_ray.errors import UserError
from sdoh_ray.labels import BINARY, LabelSet
from sdoh_ray.models.encoder import FeatureConfig, FeatureSpan
from sdoh_ray.models.folder import write_card
from sdoh_ray.models.hub import Pretrained
from sdoh_ray.training.settings import EncoderSettings, Settings


@dataclass(frozen=True)
class Job:
    settings: Settings
    labels: LabelSet
    base: Pretrained | None
    train: list[Example]
    validation: list[Example]
    test: list[Example] = field(default_factory=list)  # scored at the end, by the chosen epoch
    features: list[FeatureConfig] = field(default_factory=list)
    spans: dict[str, list[FeatureSpan]] = field(default_factory=dict)

    @classmethod
    def plan(
        cls,
        settings: Settings,
        labels: LabelSet,
        examples: Sequence[Example],
        validation: Sequence[Example] | None = None,
        test: Sequence[Example] = (),
    ) -> "Job":
        """Without `validation`, a share of `examples` is set aside for it."""
        if validation is None:
            share = settings.validation_share
            parts = stratify(examples, labels, [1 - share, share], settings.seed)
            examples, validation = (
                [e for e, p in zip(examples, parts, strict=True) if p == n] for n in (0, 1)
            )
        if not any(example.tags for example in examples):
            raise UserError("No training sentence has a tag, so there is nothing to learn. Add some that do.")
        if settings.positives_only:
            examples = [example for example in examples if example.tags]
            validation = [example for example in validation if example.tags] or validation
        is_binary = isinstance(settings, EncoderSettings) and settings.binary
        return cls(
            settings,
            BINARY if is_binary else labels.seen_in(tag for example in examples for tag in example.tags),
            Pretrained.pin(settings.base) if settings.base else None,
            list(examples),
            list(validation),
            list(test),
        )

    def key(self, workers: int) -> str:
        """Equal for two jobs only if one may resume from the other's checkpoints."""
        parts = (self.train, self.validation, self.test)
        rows = [[(example.text, example.tags, example.adverse) for example in part] for part in parts]
        return hashlib.sha256(
            repr((self.settings, self.base, self.features, rows, workers)).encode()
        ).hexdigest()[:12]

    def write_card(self, folder: Path, title: str, best: dict) -> None:
        counts = Counter(tag for example in self.train for tag in example.tags)
        files = sorted({PurePosixPath(example.source).name for example in self.train})
        settings = self.settings.model_dump(exclude={"about", "labels", "resources", "template"})
        write_card(
            folder,
            title,
            {
                "About": self.settings.about,
                "Data": f"{len(self.train):,} training and {len(self.validation):,} validation sentences from "
                f"{', '.join(files)}.\n\n| tag | training sentences |\n|---|---|\n"
                + "\n".join(f"| {tag} | {count} |" for tag, count in sorted(counts.items())),
                "Training": f"Epoch {best['epoch']} was kept, with a validation loss of "
                f"{best['validation_loss']:.4f}.\n\n"
                + "\n".join(f"    {key}: {value}" for key, value in settings.items()),
            },
        )
