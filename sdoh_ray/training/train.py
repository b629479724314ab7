"""`sdoh train`: labelled files in, a model folder out."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress

from sdoh_ray.data.labelled import read_examples
from sdoh_ray.data.splits import Split
from sdoh_ray.models.folder import SPLITS
from sdoh_ray.ray_cluster import connect
from sdoh_ray.storage import check_vacant, download, locate, new_folder
from sdoh_ray.training.job import Job, check_features, with_features
from sdoh_ray.training.prompted import write_untrained
from sdoh_ray.training.settings import LlmSettings, Settings

_FEWEST_STEPS = 80


def train(
    data: Sequence[str],
    output: str,
    settings: Settings,
    splits: str | None = None,
    workers: int = 1,
    address: str | None = None,
    encoding: str = "utf-8",
    on_plan: Callable[[str], None] = lambda plan: None,
    on_step: Callable[[dict], None] = lambda state: None,
) -> list[dict]:
    """Train on Ray Train, resuming from `OUTPUT.checkpoints` if that is there. Returns a row per epoch."""
    target = locate(output)
    check_vacant(target)
    if isinstance(settings, LlmSettings) and not settings.is_trained:
        with new_folder(target) as draft:
            write_untrained(draft, settings)
        return []

    examples, labels = read_examples(data, settings.labels, encoding)
    split = (
        Split.read(splits, examples) if splits else Split.stratified(examples, labels, settings.split, settings.seed)
    )
    job = Job.plan(settings, labels, split)
    check_features([job])
    if (steps := settings.epochs * -(-len(job.split.train) // settings.batch_size)) < _FEWEST_STEPS:
        enough = -(-_FEWEST_STEPS * settings.epochs // steps)
        on_plan(f"These few sentences make only {steps} steps. If the model finds too little, --set epochs={enough}.")
    storage = target.with_name(f"{target.name}.checkpoints")
    with connect(address):
        from sdoh_ray.training import ray_train

        sized = ray_train.Workers.fitting(settings, workers)
        if plan := sized.plan(job):
            on_plan(plan)
        ray_train.claim_storage(storage)
        supplies = ray_train.Supplies(job)
        [job] = with_features([job])
        with ray_train.relay(on_step) as progress:
            checkpoint = ray_train.run(job, supplies, sized, storage, progress)

    state = json.loads((checkpoint / ray_train.RESULT).read_bytes())
    with new_folder(target) as draft:
        download(checkpoint / ray_train.MODEL, draft)
        split.write(draft / SPLITS, labels)
    storage.fs.rm(checkpoint.parent.path, recursive=True)
    with suppress(OSError):  # it stays if it holds another job's checkpoints
        storage.rmdir(recursive=False)
    return state["history"]
