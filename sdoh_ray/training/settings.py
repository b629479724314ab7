"""Training settings: a preset file, with overrides from the command line."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    Field,
    PositiveFloat,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from sdoh_ray.data.splits import DEFAULT_SHARES
from sdoh_ray.errors import UserError, first_line
from sdoh_ray.labels import LabelSet
from sdoh_ray.models.encoder import Head
from sdoh_ray.storage import locate

PRESETS = Path(__file__).parent.parent / "presets"


class CommonSettings(BaseModel, extra="forbid"):
    base: str | None = None  # a hub name or folder; none is a tiny model with random weights
    labels: LabelSet | None = None
    epochs: int = Field(3, gt=0)
    learning_rate: float = Field(5e-5, gt=0)
    head_learning_rate: float | None = Field(None, gt=0)
    batch_size: int = Field(32, gt=0)  # sentences a step, over all workers
    weight_decay: float = Field(0.01, ge=0)
    lora_rank: int = Field(0, ge=0)
    positives_only: bool = False
    split: tuple[PositiveFloat, ...] = Field(DEFAULT_SHARES, min_length=2, max_length=3)  # train, validation, test
    keep_best: Literal["f1", "loss"] = "f1"  # on the validation sentences
    seed: int = Field(0, ge=0, lt=2**31)
    checkpoint_seconds: float = Field(120, ge=0)
    gpus_per_worker: float = Field(1, ge=0, le=1)  # where the cluster has any
    about: str = ""  # for the card: where the data and its labels came from

    @property
    def is_trained(self) -> bool:
        return True

    @field_validator("labels", mode="before")
    @classmethod
    def _label_set(cls, given: Any) -> Any:
        """Takes a list of categories, a mapping as in `LabelSet`, or a YAML file of either."""
        if isinstance(given, str):
            given = _read_yaml(given) if given.endswith((".yaml", ".yml", ".json")) else given.split(",")
        if isinstance(given, list):
            given = dict.fromkeys(map(str, given))
        return {"categories": given} if isinstance(given, dict) and "categories" not in given else given


class EncoderSettings(CommonSettings):
    kind: Literal["encoder"] = "encoder"
    start_from: str | None = None  # an encoder to go on from, with its own shape and labels
    binary: bool = False
    window: int = Field(96, ge=16, le=512)
    transformer_dropout: bool = True  # without it, a step on a CPU takes a quarter less time
    head: Head = Head()
    features: list[str] = []
    resources: dict[str, str] = {}  # what computes a feature, where not its default
    feature_cache: str | None = None  # a folder made by `sdoh featurize`

    @field_validator("features", mode="before")
    @classmethod
    def _list(cls, given: Any) -> Any:
        return given.split(",") if isinstance(given, str) else given or []

    @field_validator("head")
    @classmethod
    def _padding_fits(cls, head: Head) -> Head:
        if head.padding >= head.kernel:
            raise ValueError("padding must be less than kernel")
        return head

    @model_validator(mode="after")
    def _features_need_a_new_head(self) -> Self:
        if self.start_from and self.features:
            raise ValueError("start_from and features do not go together")
        return self


class LlmSettings(CommonSettings):
    kind: Literal["llm"]
    base: str
    method: Literal["head", "generative", "few-shot", "adapter"] = "head"
    lora_rank: int = Field(16, gt=0)
    lora_dropout: float = Field(0.1, ge=0, lt=1)
    gradient_checkpointing: bool = False
    deepspeed: bool = False
    template: str | None = None  # a Jinja file
    adapter: str | None = None  # a PEFT adapter's hub name or folder, for the method `adapter`
    constrained: bool = True
    chat: bool = False  # put the prompt in the model's chat format
    layers: int | None = Field(None, gt=0)  # keep only the first few, for tests
    window: int = Field(256, ge=16)

    @model_validator(mode="after")
    def _adapter_has_its_method(self) -> Self:
        if (self.method == "adapter") != (self.adapter is not None):
            raise ValueError("method=adapter and adapter=NAME go together")
        return self

    @property
    def is_trained(self) -> bool:
        return self.method in ("head", "generative")

    def is_sharded(self, workers: int) -> bool:
        return self.deepspeed and workers > 1


Settings = Annotated[EncoderSettings | LlmSettings, Field(discriminator="kind")]


def load_settings(preset: str, overrides: Iterable[str] = ()) -> Settings:
    """A named preset or a YAML file, with `key=value` overrides. Dots reach into groups: `head.kernel=5`."""
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.yaml"))}
    if preset not in presets and not locate(preset).is_file():
        raise UserError(f"There is no preset {preset!r}. Give a YAML file or one of {', '.join(presets)}.")
    values = _read_yaml(str(presets.get(preset, preset)))
    if not isinstance(values, dict):
        raise UserError(f"{preset} is not a preset. It must hold `key: value` lines.")
    for override in overrides:
        key, equals, text = override.partition("=")
        *groups, name = key.strip().split(".")
        group = values
        try:
            for part in groups:
                group = group.setdefault(part, {})
            group[name] = text if name == "about" else yaml.safe_load(text)
        except (yaml.YAMLError, TypeError, AttributeError):
            equals = ""
        if not equals:
            raise UserError(f"Cannot read --set {override}. Write KEY=VALUE, as in --set epochs=2.")
    try:
        return TypeAdapter(Settings).validate_python({"kind": "encoder"} | values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][1:]))
        reason = "there is no such setting" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise UserError(f"Bad setting {key}: {reason}. docs/training.md lists the settings.") from None


def _read_yaml(name: str) -> Any:
    try:
        return yaml.safe_load(locate(name).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {name} ({first_line(error)}). Give a YAML file.") from None
