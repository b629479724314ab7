"""`sdoh cascade`: fit a screen to a labeller, and set each gate's thresholds for a budget of lost findings."""

import shutil
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from sdoh_ray.cascade import Gate, Stage, present
from sdoh_ray.data.files import find_sources
from sdoh_ray.data.labelled import read_examples
from sdoh_ray.data.notes import Reading, check_columns, read_notes
from sdoh_ray.errors import UserError
from sdoh_ray.loading import LABELLER, CascadeConfig
from sdoh_ray.models.folder import CARD, write_card
from sdoh_ray.models.screen import Screen
from sdoh_ray.sentences import sentence_table

WRITTEN = Path(__file__).parent.parent / "written"
KEPT_APART = 0.3
HEADROOM = 0.9  # aiming at the budget itself would exceed it every other time
ENOUGH = "enough findings"
_FEWEST_FINDINGS = 10


@dataclass(frozen=True)
class Sample:
    """Sentences of notes, and written ones that are rich in the categories that notes seldom hold."""

    sentences: pa.Array
    is_written: np.ndarray
    is_kept_apart: np.ndarray

    @classmethod
    def read(cls, notes: Sequence[str], reading: Reading, examples: Sequence[str], most: int) -> "Sample":
        from_notes = _note_sentences(notes, reading, most)
        written = [example.text for example in read_examples([str(WRITTEN)])[0]]
        written = sorted(written, key=_draw)[: max(most // 4, 400)]
        if examples:
            own = Reading(sentences=True, encoding=reading.encoding)
            written += [sentence for _, sentence in _note_sentences(examples, own, most)]
        keys = [key for key, _ in from_notes] + [_draw(text[::-1]) for text in written]
        return cls(
            pa.array([sentence for _, sentence in from_notes] + written, pa.large_string()),
            np.arange(len(keys)) >= len(from_notes),
            np.array(keys) < KEPT_APART,
        )


def build_cascade(
    folder: Path,
    labeller: Stage,
    gate: Stage | None,
    sample: Sample,
    scores: np.ndarray,
    budget: float,
    with_screen: bool = True,
    on_step: Callable[[str], None] = lambda step: None,
) -> list[dict]:
    """Write the cascade. `scores` are the labeller's on the sample. Returns what it kept of each category."""
    labels = labeller.labels
    found = present(labeller, scores)
    apart = sample.is_kept_apart
    if found[apart].sum() < _FEWEST_FINDINGS or not (apart & ~sample.is_written).any():
        raise UserError(
            "The notes are too few, or the labeller finds too little in them, to calibrate on. "
            "Give more notes, or sentences rich in your labels with --examples."
        )
    stages: dict = {}
    if with_screen:
        from sdoh_ray.training.screen import fit_screen

        on_step("Fitting the screen")
        wanted = np.nan_to_num(scores[:, : found.shape[1]])
        encoders = [labeller] if gate is None else [labeller, gate]
        fitted = sample.sentences.filter(~apart), sample.is_written[~apart], wanted[~apart]
        fit_screen(folder / "screen", *fitted, labels, encoders)
        stages["screen"] = Screen(folder / "screen")
    if gate:
        stages["gate"] = gate
        shutil.copytree(gate.folder, folder / "gate")
    shutil.copytree(labeller.folder, folder / LABELLER)

    on_step("Setting thresholds")
    sentences, found, is_written = sample.sentences.filter(apart), found[apart], sample.is_written[apart]
    thresholds, passed = {}, np.ones(len(sentences), bool)
    watched = [*found.T, found.sum(axis=1) * ~is_written]  # each category, and the notes' findings as a whole
    for name, stage in stages.items():
        given = Gate(stage, 0).scores(sentences)
        bounds = [conformal_bound(np.repeat(given, counts), budget / len(stages)) for counts in watched if counts.any()]
        thresholds[name] = min(bounds)
        passed &= given >= thresholds[name]
    CascadeConfig(gates=thresholds, budget=budget).write(folder)

    rows = [
        {
            "category": category,
            "in notes": _kept(has & ~is_written, passed),
            "in examples": _kept(has & is_written, passed),
            ENOUGH: "yes" if (counts.sum() + 1) * budget >= len(stages) else "no",
        }
        for category, has, counts in zip([*labels.categories, "any sentence"], [*found.T, True], watched, strict=True)
    ]
    _write_card(folder, list(stages), budget, rows)
    return rows


def conformal_bound(scores: np.ndarray, budget: float) -> float:
    """A threshold that new findings like these fall under at most `budget` of the time (split conformal).

    The k-th lowest of n scores has k / (n + 1) of new ones below it, on average. Too few findings cannot
    tell, and the threshold then goes well below them all.
    """
    rank = max(HEADROOM * budget * (len(scores) + 1), 0.3)
    return float(np.interp(rank, np.arange(len(scores) + 1), [0, *np.sort(scores) * 0.999]))


def _note_sentences(inputs: Sequence[str], reading: Reading, most: int) -> list[tuple[float, str]]:
    """The sentences of a random choice of notes, each with a number drawn for its patient or note."""
    sources = find_sources(inputs)
    chosen: list[tuple[float, float, str]] = []
    for source in sources:
        check_columns(source, reading)
    for table in read_notes(sources, reading):
        for note in table.select(["patient_id", "text"]).to_pylist():
            chosen.append((_draw(note["text"]), _draw("apart" + (note["patient_id"] or note["text"])), note["text"]))
        chosen = _first(sorted(set(chosen)), most * 200)
    sentences = sentence_table([text for *_, text in chosen], reading.sentences).slice(0, most)
    return [(chosen[n][1], s) for n, s in zip(*(sentences[c].to_pylist() for c in ("note", "sentence")), strict=True)]


def _first(notes: Iterable[tuple[float, float, str]], characters: int) -> list[tuple[float, float, str]]:
    notes = list(notes)
    return notes[: 1 + np.searchsorted(np.cumsum([len(text) for *_, text in notes]), characters)]


def _draw(text: str) -> float:
    return zlib.crc32(text.encode()) / 2**32


def _kept(which: np.ndarray, passed: np.ndarray) -> str:
    return f"{(which & passed).sum():,} of {which.sum():,}"


def _write_card(folder: Path, gates: list[str], budget: float, rows: list[dict]) -> None:
    card = folder / LABELLER / CARD
    about = card.read_text("utf-8").partition("## About")[2].partition("\n## ")[0] if card.exists() else ""
    write_card(
        folder,
        f"Cascade: {', '.join(gates)}, labeller",
        {
            "About": about,
            "Calibration": f"The gates are set to lose at most {budget:.1%} of the labeller's findings. This is what "
            "passed them, among the sentences on which their thresholds were set.\n\n"
            + "\n".join(f"| {' | '.join(cells)} |" for cells in (rows[0], ["---"] * 4, *(r.values() for r in rows))),
            "Stages": "Each stage's folder has a card of its own.",
        },
    )
