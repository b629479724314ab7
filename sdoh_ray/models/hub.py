"""Pretrained models: from a folder, the local hub cache, or the hub when they are missing."""

from pathlib import Path

from pydantic import BaseModel

from sdoh_ray.errors import UserError
from sdoh_ray.models.folder import BUNDLED

_DESCRIPTION = ["config.json", "*_config.json", "tokenizer*", "special_tokens_map.json", "vocab.*", "*.jinja"]
_DESCRIPTION += ["merges.txt"]
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"]


class Pretrained(BaseModel, frozen=True):
    """A hub model at one revision, or a local folder (which has none)."""

    name: str
    revision: str | None = None

    @classmethod
    def pin(cls, name: str) -> "Pretrained":
        """Fix what a name means today. Fetches the config and tokenizer, but no weights."""
        if (folder := Path(name).expanduser()).is_dir():
            return cls(name=str(folder.resolve()))
        if name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise UserError(f"There is no folder {name}. Give a model's folder or its name on the hub.")
        return cls(name=name, revision=_snapshot(name, None, weights=False).name)

    def fetch(self, stage: Path | None = None, weights: bool = True) -> Path:
        """The folder of its files. A copy bundled with `stage` comes first."""
        if stage and self.bundled(stage).is_dir():
            return self.bundled(stage)
        if self.revision:
            return _snapshot(self.name, self.revision, weights)
        if not Path(self.name).is_dir():
            raise UserError(f"This machine has no folder {self.name}. Mount it, or use `sdoh bundle`.")
        return Path(self.name)

    def bundled(self, stage: Path) -> Path:
        return stage / BUNDLED / Path(self.name).name


def _snapshot(name: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    for config in ("config.json", "adapter_config.json"):
        cached = try_to_load_from_cache(name, config, revision=revision)
        if isinstance(cached, str) and _is_whole(Path(cached).parent, weights):
            return Path(cached).parent
    try:
        patterns = _DESCRIPTION + _WEIGHTS if weights else _DESCRIPTION
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError:
        raise UserError(
            f"{name} is gated. Accept its licence at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN on every node."
        ) from None
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot download {name} from the model hub ({type(error).__name__}). Check the name and the "
            "network, and set HF_TOKEN if it is gated or private. On a closed network, use `sdoh bundle`."
        ) from None
    if not _is_whole(folder, weights):
        raise UserError(f"{name} has no safetensors weights here. Reconnect to the hub, or give a folder.")
    return folder


def _is_whole(folder: Path, weights: bool) -> bool:
    if (folder / "adapter_config.json").exists():
        return not weights or (folder / "adapter_model.safetensors").exists()
    shards = [path.stem for path in folder.glob("model*.safetensors")]
    has_weights = "model" in shards or any(name.endswith(f"-of-{len(shards):05}") for name in shards)
    return any(folder.glob("tokenizer*")) and (has_weights or not weights)
