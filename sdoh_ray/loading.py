"""Open a model folder, of any kind, as a cascade."""

import hashlib
import os
from functools import partial
from pathlib import Path
from typing import Literal

from sdoh_ray.cascade import Cascade, Gate, Stage
from sdoh_ray.errors import UserError
from sdoh_ray.models.encoder import Encoder, EncoderConfig
from sdoh_ray.models.folder import CONFIG, Config, damaged, fingerprint, read_config
from sdoh_ray.models.screen import Screen
from sdoh_ray.storage import cached, download, is_local, locate

STARTER = Path(__file__).parent / "starter"
LABELLER = "labeller"


class CascadeConfig(Config):
    """Each gate, and the labeller, is a model folder of that name beside this config."""

    kind: Literal["cascade"] = "cascade"
    gates: dict[Literal["screen", "gate"], float]  # in order, with the threshold of each
    budget: float


def load(model: str | os.PathLike = "starter", precise: bool = False) -> Cascade:
    """Open `starter`, or a model's folder or URL. With `precise`, models run plainly in fp32."""
    folder = model_folder(model)
    if read_config(folder).get("kind") != "cascade":
        return Cascade(load_stage(folder, precise), {}, folder, fingerprint(folder))
    config = CascadeConfig.read(folder)
    gates: dict[str, Gate] = {
        name: Gate(load_stage(folder / name, precise, is_gate=True), threshold)
        for name, threshold in config.gates.items()
    }
    return Cascade(load_stage(folder / LABELLER, precise), gates, folder, fingerprint(folder), config.budget)


def model_folder(model: str | os.PathLike) -> Path:
    if model == "starter":
        return STARTER
    place = locate(model)
    if not place.is_dir():
        raise UserError(f"There is no model folder {model}. Check the path, or leave it out to use `starter`.")
    if is_local(place):
        return Path(place.path)
    listing = sorted((name, place.fs.ukey(name)) for name in place.fs.find(place.path))
    return cached(f"models/{hashlib.sha256(repr(listing).encode()).hexdigest()[:16]}", partial(download, place))


def load_stage(folder: Path, precise: bool = False, is_gate: bool = False) -> Stage:
    match read_config(folder).get("kind"):
        case "screen":
            return Screen(folder)
        case "encoder" if features := EncoderConfig.read(folder).features:
            from sdoh_ray.features.annotator import Annotator

            return Encoder(folder, Annotator(features, folder), precise, is_gate)
        case "encoder":
            return Encoder(folder, None, precise, is_gate)
        case "llm":
            from sdoh_ray.models.llm import Llm

            return Llm(folder, precise)
    raise damaged(folder / CONFIG, "names no kind of stage that this version knows")
