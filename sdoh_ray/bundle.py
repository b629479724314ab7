"""`sdoh bundle`: a model's folder with everything inside that it would otherwise fetch."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from sdoh_ray.errors import UserError
from sdoh_ray.loading import load
from sdoh_ray.models.encoder import Encoder, FeatureSource
from sdoh_ray.models.folder import CARD, own_files
from sdoh_ray.models.llm import Llm
from sdoh_ray.storage import locate, new_folder

_OTHER_WEIGHTS = (".bin", ".gguf", ".h5", ".msgpack", ".onnx", ".ot", ".pt", ".pth")


def bundle(model: str, output: str) -> int:
    """Write the bundle, which has the model's fingerprint, and return its size in bytes."""
    cascade = load(model)
    if str(locate(output)).startswith(f"{cascade.folder.resolve()}/"):
        raise UserError(f"{output} lies inside the model, and would change it. Give -o another folder.")
    stages = [*(gate.stage for gate in cascade.gates.values()), cascade.labeller]
    with new_folder(output) as draft:
        folders = {cascade.folder, *(stage.folder for stage in stages)}
        _copy({file for folder in folders for file in (*own_files(folder), *folder.glob(CARD))}, cascade.folder, draft)
        for stage in stages:
            copy = draft / stage.folder.relative_to(cascade.folder)
            if isinstance(stage, Encoder | Llm) and (base := stage.config.base):
                source = base.fetch(stage.folder)
                _copy(_pretrained_files(source), source, base.bundled(copy))
            if isinstance(stage, Encoder) and isinstance(stage.annotate, FeatureSource):
                stage.annotate.bundle(copy)
        return sum(path.stat().st_size for path in draft.rglob("*") if path.is_file())


def _pretrained_files(folder: Path) -> list[Path]:
    """A checkout of a hub model often holds its weights several times over."""
    files = [path for path in folder.iterdir() if path.is_file() and not path.name.startswith(".")]
    if any(path.suffix == ".safetensors" for path in files):
        return [path for path in files if path.suffix not in _OTHER_WEIGHTS]
    return files


def _copy(files: Iterable[Path], source: Path, target: Path) -> None:
    for file in files:
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)  # the content, where the hub cache has a link
