"""Many training runs that are each tested, as cross-validation and ablation need. A rerun does what is missing."""

import csv
import hashlib
import io
import json
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from upath import UPath

from sdoh_ray.cascade import present, score_once
from sdoh_ray.data.labelled import Example, category_matrix, read_examples
from sdoh_ray.errors import UserError
from sdoh_ray.evaluation.metrics import score_labels
from sdoh_ray.labels import LabelSet
from sdoh_ray.models.encoder import Encoder
from sdoh_ray.models.llm import Llm
from sdoh_ray.models.llm_size import Shape
from sdoh_ray.ray_cluster import Capacity, connect, keep_to_own_gpus
from sdoh_ray.storage import check_vacant, download, locate, write_whole
from sdoh_ray.training.job import Job, check_features, with_features
from sdoh_ray.training.prompted import write_untrained
from sdoh_ray.training.settings import LlmSettings, Settings

if TYPE_CHECKING:
    from sdoh_ray.training.ray_train import Supplies, Workers

FORMAT_VERSION = 1
_MANIFEST = "experiment.json"


@dataclass
class Experiment:
    data: Sequence[str]
    output: str
    settings: Settings
    workers: int = 1
    address: str | None = None
    encoding: str = "utf-8"
    show: Callable[[str, int, int], None] = lambda text, done, total: None

    @cached_property
    def folder(self) -> UPath:
        return locate(self.output)

    @cached_property
    def labelled(self) -> tuple[list[Example], LabelSet]:
        return read_examples(self.data, self.settings.labels, self.encoding)

    def run(self, jobs: dict[str, Job], design: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Each job's history and test predictions. `design` is what else must not change in a rerun."""
        check_features(jobs.values())
        self.claim(design, next(iter(jobs.values())))
        paths = {name: self.folder / "runs" / f"{name}.json" for name in jobs}
        if missing := [name for name in jobs if not paths[name].exists()]:
            with connect(self.address):
                prepared = with_features([jobs[name] for name in missing])
                self._train_all(dict(zip((paths[name] for name in missing), prepared, strict=True)), len(jobs))
        return {name: json.loads(path.read_bytes()) for name, path in paths.items()}

    def write_csv(self, name: str, rows: list[dict[str, Any]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list({key: None for row in rows for key in row}), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_whole(self.folder / name, text.getvalue().encode())

    def claim(self, design: dict[str, Any], first: Job) -> None:
        """Make the folder, or check that it holds this same experiment."""
        rows = [(e.text, e.tags, e.adverse, e.group) for e in self.labelled[0]]
        parts = [[e.number for e in part] for part in first.split.parts.values()]
        files = {"template text": _digest(first.template), "split rows": _digest(parts)}
        manifest = design | {
            "format_version": FORMAT_VERSION,
            "settings": self.settings.model_dump(mode="json", exclude_defaults=True, exclude={"gpus_per_worker"}),
            "data": _digest(rows),
        }
        manifest |= files
        path = self.folder / _MANIFEST
        if not path.exists():
            check_vacant(self.folder)
            write_whole(path, json.dumps(manifest, indent=2).encode())
        earlier = files | json.loads(path.read_bytes())  # the folders of 0.1.0 do not record these
        if changed := [key for key in manifest if earlier.get(key) != manifest[key]]:
            raise UserError(f"{self.folder} holds a run with other {changed[0]}. Give -o a new folder.")

    def _train_all(self, jobs: dict[UPath, Job], total: int) -> None:
        from sdoh_ray.training.ray_train import Supplies, Workers, claim_storage

        workers = Workers.fitting(self.settings, self.workers, len(jobs))
        done = total - len(jobs)
        first = next(iter(jobs.values()))  # they all have its base model
        self.show(workers.plan(first) or f"{done} of {total} runs done", done, total)
        storage = self.folder / "checkpoints"
        claim_storage(storage)
        run = partial(_train_and_test, Supplies(first), workers, _gpus_to_test(first, workers), storage)
        threads = ThreadPoolExecutor(workers.at_once)
        try:
            runs = [threads.submit(run, job, path) for path, job in jobs.items()]
            for count, finished in enumerate(as_completed(runs), done + 1):
                finished.result()
                self.show(f"{count} of {total} runs done", count, total)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        if storage.exists():
            storage.fs.rm(storage.path, recursive=True)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _gpus_to_test(job: Job, workers: "Workers") -> int:
    """An LLM may need more GPUs to be tested than one training worker has."""
    if not (workers.gpus and job.base and isinstance(job.settings, LlmSettings)):
        return 0
    capacity = Capacity.of_cluster()
    gpus = Shape.read(job.base.fetch(weights=False)).gpus_to_serve(capacity.gpu_bytes())
    capacity.check(1, "GPU", gpus, "labeller")
    return gpus


def _train_and_test(supplies: "Supplies", workers: "Workers", gpus: int, storage: UPath, job: Job, path: UPath) -> None:
    import ray

    from sdoh_ray.training.ray_train import MODEL, RESULT, run

    result: dict[str, Any] = {"history": [], "best_epoch": 0}
    model, is_llm = None, isinstance(job.settings, LlmSettings)
    storage /= path.stem
    if job.settings.is_trained:
        checkpoint = run(job, supplies, workers, storage, test=None if is_llm else _test)
        result, model = json.loads((checkpoint / RESULT).read_bytes()), checkpoint / MODEL
    if is_llm:
        test = ray.remote(num_cpus=workers.cpus, num_gpus=gpus, max_calls=1)(lambda: _test(supplies(job), model))
        result |= ray.get(test.remote())
    write_whole(path, json.dumps(result).encode())
    if model:
        storage.fs.rm(storage.path, recursive=True)


def _test(job: Job, model: UPath | None) -> dict[str, Any]:
    keep_to_own_gpus()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if model:
            download(model, folder)
        if isinstance(job.settings, LlmSettings):
            if not model:
                write_untrained(folder, job.settings)
            stage: Encoder | Llm = Llm(folder)
        else:  # in fp32, since an export would take longer than it saves
            stage = Encoder(folder, job.annotate, precise=True)
        scores = score_once(stage, pa.array([example.text for example in job.split.test]))
    return {
        "scores": scores[:, : len(stage.thresholds)].round(4).tolist(),
        "predicted": present(stage, scores).tolist(),
    }


def measure(job: Job, result: dict[str, Any]) -> dict[str, float]:
    """A run's test metrics, flat. `macro_f1` is over the labels; `with_none_macro_f1` is the paper's."""
    truth, predicted = category_matrix(job.split.test, job.labels), np.array(result["predicted"])
    scores = score_labels(truth, predicted, list(job.labels.categories))
    flat = {
        f"{prefix}{average}_{name}": part[average][name]
        for prefix, part in (("", scores), ("with_none_", scores["with_none"]))
        for average in ("macro", "micro", "weighted")
        for name in ("f1", "precision", "recall")
    }
    flat["accuracy"] = float((truth == predicted).all(axis=1).mean())
    return flat | {
        f"{name}_f1": scores["labels"][name]["f1"]
        for name in job.labels.categories
        if scores["labels"][name]["support"]
    }
