"""The concept feature: MedCAT links tokens to concepts, and a frozen model embeds each concept."""

import json
import os
import shutil
import zipfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

from sdoh_ray.errors import SentenceError, UserError, first_line, require
from sdoh_ray.features.extractor import MARKS, Extractor, Resource
from sdoh_ray.models.devices import pad, token_batches
from sdoh_ray.models.hub import Pretrained
from sdoh_ray.storage import cached

os.environ["MEDCAT_DISABLE_VERSION_CHECK"] = "true"  # or importing MedCAT asks a registry for updates

_CONCEPT_TOKENS = 256
_OLD_WEIGHTS = "pytorch_model.bin"


class Linker(Extractor):
    """Marks each mention of a concept with the concept's `name:definition`."""

    def __init__(self, resource: Resource) -> None:
        require("medcat", "medcat")
        self.resource, self.path, self.library = resource, Path(resource.name), version("medcat")
        if not self.path.exists():
            raise resource.unusable(f"({self.path}) is not on this machine")
        top = zipfile.Path(self.path) if zipfile.is_zipfile(self.path) else self.path
        if not (top.is_dir() and {"cdb", "cdb.dat"} & {entry.name for entry in top.iterdir()}):
            raise resource.unusable(f"({self.path}) is not a MedCAT model pack")

    @cached_property
    def cat(self) -> Any:
        from medcat.cat import CAT
        from medcat.tokenizing.spacy_impl import tokenizers

        tokenizers.ensure_spacy_model = lambda name: None  # it would install the pipeline that a pack names
        try:
            folder = self.path
            if folder.is_file():  # MedCAT would unpack it beside the original, from every actor at once
                folder = cached(f"medcat/{self.digest}", partial(shutil.unpack_archive, folder, format="zip"))
            # Add-ons such as MetaCAT change no link, and need an older Transformers.
            if (folder / "cdb").is_dir():
                return CAT.load_model_pack(str(folder), config_dict={"components": {"addons": []}})
            # The converter of MedCAT 1's packs takes no config. It loads each add-on that it sees, and prints.
            with TemporaryDirectory() as view, redirect_stdout(None):
                for entry in folder.absolute().iterdir():
                    if not entry.name.startswith(("meta_", "rel_")):
                        Path(view, entry.name).symlink_to(entry)
                return CAT.load_model_pack(view)
        except Exception as error:  # a pack is a pickle, which can fail in any way
            raise self.resource.unusable(f"({self.path}) does not load: {first_line(error)}") from None

    def __call__(self, texts: Sequence[str]) -> pa.Table:
        cat = self.cat
        try:
            found = [cat.get_entities(text).get("entities", {}).values() for text in texts]
        except Exception as error:  # its message may quote the text
            raise SentenceError(
                f"The pack {self.path} failed on a sentence ({type(error).__name__}). Check that it runs by itself."
            ) from None
        rows = [sorted((m["start"], m["end"], self._concept(m["cui"])) for m in mentions) for mentions in found]
        return pa.table({"spans": pa.array(rows, MARKS)})

    def _concept(self, cui: str) -> str:
        cdb = self.cat.cdb
        in_old_packs = cdb.addl_info.get("cui2description", {})
        definition = cdb.cui2info[cui]["description"] or in_old_packs.get(cui) or ""
        return f"{cdb.get_name(cui)}:{definition}"


class Embedder(Extractor):
    """The mean of a sentence-transformers model's last layer."""

    def __init__(self, resource: Resource) -> None:
        name, _, revision = resource.name.partition("@")
        if Path(resource.name).is_absolute():
            name, revision = resource.name, ""
        try:
            model = Pretrained(name=name, revision=revision) if revision else Pretrained.pin(name)
            self.path = model.fetch(weights=False)
            if model.revision and not self._weights():
                _download_weights(model)
        except UserError as error:
            raise resource.unusable(f"is missing: {first_line(error).partition('. ')[0]}") from None
        self.resource = replace(resource, name=f"{name}@{model.revision}") if model.revision else resource
        self.library = version("transformers")
        try:
            self.width: int = json.loads((self.path / "config.json").read_bytes())["hidden_size"]
        except (OSError, ValueError, KeyError):
            self.width = 0
        if not (self.width and self._weights()):
            raise resource.unusable(f"({name}) lacks the config or the weights of a BERT-like model")

    def _weights(self) -> list[Path]:
        return sorted(self.path.glob("model*.safetensors")) or list(self.path.glob(_OLD_WEIGHTS))

    def files(self) -> list[Path]:
        return [self.path / "config.json", *self._weights()]  # a hub folder gains other files over time

    @cached_property
    def parts(self) -> tuple[Any, Any]:
        import torch
        from transformers import AutoModel, AutoTokenizer

        import sdoh_ray.models.torch_setup  # noqa: F401 (quietens Transformers)

        model = AutoModel.from_pretrained(self.path, dtype=torch.float32).requires_grad_(False)
        return AutoTokenizer.from_pretrained(self.path), model

    def __call__(self, texts: Sequence[str]) -> pa.Table:
        import torch

        tokenizer, model = self.parts
        tokens = tokenizer(list(texts), truncation=True, max_length=_CONCEPT_TOKENS)["input_ids"]
        vectors = np.empty((len(texts), self.width), np.float32)
        for batch in token_batches(list(map(len, tokens)), 1024, padded=True):
            ids, mask = map(torch.from_numpy, pad([tokens[i] for i in batch], tokenizer.pad_token_id))
            hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state
            vectors[batch] = ((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).numpy()
        return pa.table({"vector": pa.array(list(vectors), pa.list_(pa.float32()))})


def _download_weights(model: Pretrained) -> None:
    """Many sentence-transformers models predate safetensors. PyTorch reads only tensors from their files."""
    from huggingface_hub import hf_hub_download

    try:
        model.fetch()
    except UserError as error:
        try:
            hf_hub_download(model.name, _OLD_WEIGHTS, revision=model.revision)
        except (OSError, ValueError):
            raise error from None
