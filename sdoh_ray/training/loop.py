"""The training loop of every kind of model. It runs in one process, or in each of a process group."""

import json
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, distributed

from sdoh_ray.data.labelled import Example, category_matrix
from sdoh_ray.errors import UserError
from sdoh_ray.evaluation.metrics import f1_by_column
from sdoh_ray.models.windows import sigmoid
from sdoh_ray.training.decisions import best_temperature, best_threshold
from sdoh_ray.training.encoder import EncoderLearner
from sdoh_ray.training.engines import Engine, rank_and_workers
from sdoh_ray.training.job import Job
from sdoh_ray.training.settings import EncoderSettings


@dataclass
class State:
    """How far training has come."""

    steps: int
    step: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)  # a row per epoch
    best_epoch: int = 0
    thresholds: list[float] = field(default_factory=list)  # of the best epoch
    temperature: float = 1.0  # that its logits are divided by


def fit(
    job: Job,
    folder: Path,
    resume: Path | None = None,
    on_checkpoint: Callable[[Path], None] | None = None,
    on_step: Callable[[State], None] = lambda state: None,
) -> State:
    """Train, and write the best epoch into `folder` as a model.

    Batches and dropout follow from the seed and the step, so a resumed run ends as an unbroken one does.
    """
    settings = job.settings
    rank, workers = rank_and_workers()
    per_epoch = -(-len(job.split.train) // settings.batch_size)
    state = State(steps=per_epoch * settings.epochs)
    torch.manual_seed(settings.seed)
    torch.set_flush_denormal(True)  # gradients of easy sentences underflow, which slows a CPU down
    engine = _engine(job, state.steps)
    best: dict[str, Tensor] = {}
    if resume:
        engine.load(resume)
        state = State(**json.loads((resume / "state.json").read_bytes()))
        best = load_file(resume / "best.safetensors")

    saved_at = time.monotonic()
    for epoch in range(state.step // per_epoch, settings.epochs):
        for batch in _epoch_batches(job, epoch)[state.step % per_epoch :]:
            torch.manual_seed(hash((settings.seed, state.step, rank)))
            engine.learner.train()
            own = batch[rank::workers]
            losses, _ = engine.forward(own or batch[:1])  # a worker with no share must still take part
            engine.step(losses[: len(own)].sum() * workers / len(batch))
            state.step += 1
            if state.step % per_epoch == 0 and _validate(engine, job, state):
                best = {
                    name: tensor / state.temperature
                    if name.rpartition(".")[0] == engine.learner.output_layer
                    else tensor
                    for name, tensor in engine.weights().items()
                }
            on_step(state)
            is_due = state.step < state.steps and time.monotonic() - saved_at >= settings.checkpoint_seconds
            if on_checkpoint and _gather(is_due)[0]:
                _checkpoint(engine, state, best, on_checkpoint)
                saved_at = time.monotonic()

    if rank == 0:
        folder.mkdir(parents=True, exist_ok=True)
        engine.learner.save(folder, best, state.thresholds)
        job.write_card(folder, engine.learner.title, state.history[state.best_epoch - 1])
    return state


def _engine(job: Job, steps: int) -> Engine:
    settings = job.settings
    if isinstance(settings, EncoderSettings):
        return Engine(EncoderLearner(job, settings), settings, steps)
    from sdoh_ray.training.llm import llm_engine

    return llm_engine(job, settings, steps)


def _epoch_batches(job: Job, epoch: int) -> list[list[Example]]:
    """Shuffled batches, each of sentences of about one length, since padding costs as much as text."""
    random = np.random.default_rng([job.settings.seed, epoch])
    lengths = np.array([len(example.text) for example in job.split.train])
    order = np.argsort(lengths * random.uniform(0.85, 1.15, len(lengths)))
    batches = _chunks([job.split.train[i] for i in order], job.settings.batch_size)
    return [batches[i] for i in random.permutation(len(batches))]


def _validate(engine: Engine, job: Job, state: State) -> bool:
    """Add the epoch to the history, and say whether it is the best so far."""
    rank, workers = rank_and_workers()
    engine.learner.eval()
    seen: list[Example] = []
    loss, rows = 0.0, []
    for batch in _chunks(sorted(job.split.validation, key=lambda e: len(e.text)), job.settings.batch_size):
        own = batch[rank::workers]
        with torch.no_grad():
            losses, logits = engine.forward(own or batch[:1])
        seen += own
        loss += losses[: len(own)].sum().item()
        if logits is not None:
            rows += logits[: len(own), : len(job.labels.categories)].float().tolist()
    all_seen, all_losses, all_logits = zip(*_gather((seen, loss, rows)), strict=True)

    epoch = {"epoch": len(state.history) + 1, "validation_loss": sum(all_losses) / len(job.split.validation)}
    if not np.isfinite(epoch["validation_loss"]):
        raise UserError("Training diverged. Try a lower rate, as in --set learning_rate=1e-5.")
    thresholds, temperature = [0.5] * len(job.labels.categories), 1.0
    if any(all_logits):
        truth = category_matrix([example for part in all_seen for example in part], job.labels)
        given = np.array([row for part in all_logits for row in part])
        temperature = best_temperature(truth, given) if engine.learner.output_layer else 1.0
        given = sigmoid(given / temperature)
        present = truth.any(axis=0)
        epoch["macro_f1"] = float(f1_by_column(truth, given >= 0.5)[present].sum() / max(present.sum(), 1))
        thresholds = list(map(best_threshold, truth.T, given.T))
    state.history.append(epoch)
    by_f1 = job.settings.keep_best == "f1"
    is_best = epoch is max(state.history, key=lambda e: (by_f1 * e.get("macro_f1", 0), -e["validation_loss"]))
    if is_best:
        state.best_epoch, state.thresholds, state.temperature = len(state.history), thresholds, temperature
    return is_best


def _checkpoint(engine: Engine, state: State, best: dict[str, Tensor], keep: Callable[[Path], None]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        engine.save(folder)
        if rank_and_workers()[0] == 0:
            (folder / "state.json").write_text(json.dumps(asdict(state)))
            save_file(best, folder / "best.safetensors")
        keep(folder)


def _gather(own: Any) -> list[Any]:
    """Every worker's value."""
    values = [own] * rank_and_workers()[1]
    if len(values) > 1:
        distributed.all_gather_object(values, own)
    return values


def _chunks(examples: Sequence[Example], size: int) -> list[list[Example]]:
    return [list(examples[start : start + size]) for start in range(0, len(examples), size)]
