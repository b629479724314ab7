"""The commands that make models."""

from typing import Annotated

from typer import Argument, Option

from sdoh_ray.cli import options as o


def train(
    output: o.Output,
    data: Annotated[list[str] | None, Argument(help="Labelled sentences. A few-shot model needs none.")] = None,
    preset: o.Preset = "encoder",
    overrides: o.Overrides = None,
    splits: o.Splits = None,
    workers: o.Workers = 1,
    address: o.Address = None,
    encoding: o.Encoding = "utf-8",
) -> None:
    """Train a labeller or a gate. After an interruption, the same command resumes."""
    from sdoh_ray.cli import display
    from sdoh_ray.training.settings import load_settings
    from sdoh_ray.training.train import train

    settings = load_settings(preset, overrides or ())
    with display.progress("Starting") as show:

        def on_step(state: dict) -> None:
            losses = [f", validation loss {epoch['validation_loss']:.4f}" for epoch in state["history"][-1:]]
            show(
                f"Step {state['step']:,} of {state['steps']:,}{''.join(losses)}",
                state["step"],
                state["steps"],
            )

        history = train(data or (), output, settings, splits, workers, address, encoding, display.note, on_step)
    if history:
        display.table(list(history[0]), [list(epoch.values()) for epoch in history])
    display.say(f"Saved the model in {output}")


def cascade(
    labeller: Annotated[str, Option(help="The labeller, or a cascade whose stages to calibrate anew.")],
    notes: Annotated[list[str], Option(metavar="INPUT...", help="Unlabelled notes like those you will score.")],
    output: o.Output,
    more_notes: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    gate: Annotated[str | None, Option(help="A binary model to put before the labeller.")] = None,
    screen: Annotated[bool, Option(help="Fit a screen, and put it first.")] = True,
    budget: Annotated[float, Option(min=0, max=0.5, help="The share of findings that the gates may lose.")] = 0.01,
    examples: Annotated[
        list[str] | None, Option(help="A table of sentences rich in your rare labels, to add to ours.")
    ] = None,
    max_sentences: Annotated[int, Option(min=100, help="How many of the notes' sentences to label.")] = 200_000,
    text_column: o.TextColumn = None,
    id_column: o.IdColumn = None,
    patient_column: o.PatientColumn = None,
    encoding: o.Encoding = "utf-8",
    sentences: o.Sentences = False,
    address: o.Address = None,
) -> None:
    """Put a screen, a gate or both before a labeller, calibrated to lose few of its findings."""
    from sdoh_ray.batch.remote import on_cluster
    from sdoh_ray.cascade import score_once
    from sdoh_ray.cli import display
    from sdoh_ray.data.notes import Reading
    from sdoh_ray.errors import UserError
    from sdoh_ray.loading import load, load_stage
    from sdoh_ray.storage import new_folder
    from sdoh_ray.training.calibration import ENOUGH, Sample, build_cascade

    model = load(labeller)
    gate_stage = model.gates["gate"].stage if "gate" in model.gates else None
    if gate:
        gate_stage = load_stage(load(gate).labeller.folder, is_gate=True)
    if not (screen or gate_stage):
        raise UserError("With --no-screen and no --gate, nothing stands before the labeller. Give one of them.")
    with new_folder(output) as folder, display.progress("Reading the notes") as show:
        reading = Reading(text_column, id_column, patient_column, encoding=encoding, sentences=sentences)
        sample = Sample.read(notes + (more_notes or []), reading, examples or (), max_sentences)
        show(f"Labelling {len(sample.sentences):,} sentences")
        with on_cluster(model, address) as running:
            scores = score_once(running.labeller, sample.sentences)
        rows = build_cascade(folder, model.labeller, gate_stage, sample, scores, budget, screen, show)
    display.say("What passed the gates, of the sentences kept apart to set their thresholds:\n")
    display.table(list(rows[0]), [list(row.values()) for row in rows])
    if any(row[ENOUGH] == "no" for row in rows):
        display.say(
            "With too few findings, the gates pass more than they need to, and the budget is no guarantee. "
            "Give more notes, or --examples.\n"
        )
    display.say(f"Saved the cascade in {output}")
