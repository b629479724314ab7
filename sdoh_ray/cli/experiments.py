"""The commands that measure models."""

from typing import Annotated

from typer import Option

from sdoh_ray.cli import options as o


def evaluate(
    data: o.Data,
    output: o.Output,
    model: o.Model = "starter",
    splits: o.Splits = None,
    encoding: o.Encoding = "utf-8",
    address: o.Address = None,
) -> None:
    """Measure a model on labelled sentences, or on the test rows of --splits."""
    from sdoh_ray.batch.remote import on_cluster
    from sdoh_ray.cli import display
    from sdoh_ray.data.labelled import read_examples
    from sdoh_ray.data.splits import Split
    from sdoh_ray.errors import UserError
    from sdoh_ray.evaluation import report
    from sdoh_ray.evaluation.evaluate import evaluate
    from sdoh_ray.labels import BINARY, SDOH
    from sdoh_ray.loading import load
    from sdoh_ray.storage import new_folder

    cascade = load(model)
    own = cascade.labeller.labels
    labels = None if own == BINARY else SDOH if set(own.tags) <= set(SDOH.tags) else own
    with new_folder(output) as folder, display.progress("Scoring"):
        examples, labels = read_examples(data, labels, encoding)
        split = Split.read(splits, examples) if splits else Split([], [], examples)
        if not split.test:
            raise UserError(f"{splits} has no test rows. Train with --set split=[0.6,0.2,0.2] to keep some.")
        with on_cluster(cascade, address) as running:
            result, errors = evaluate(running, split.test, labels)
            if 0 < len(split.unseen) < len(split.test):
                result["without_repeats"] = evaluate(running, split.unseen, labels)[0]
        if splits:
            result |= {"seen_in_training": len(split.test) - len(split.unseen), "splits": split.counts(labels)}
        report.write_report(folder, result, errors)
    for header, rows in report.tables(result).values():
        display.table(header, rows)
    display.say("\n".join([*report.remarks(result), f"Wrote metrics.json and report.html in {output}"]))


def crossval(
    data: o.Data,
    output: Annotated[str, Option("--output", "-o", help="A new folder or URL, or an earlier run's to finish.")],
    preset: o.Preset = "encoder",
    overrides: o.Overrides = None,
    folds: Annotated[int, Option(min=2)] = 10,
    repeats: Annotated[int, Option(min=1)] = 5,
    workers: o.Workers = 1,
    address: o.Address = None,
    encoding: o.Encoding = "utf-8",
) -> None:
    """Cross-validate, with as many folds at once as the cluster holds."""
    from sdoh_ray.cli import display
    from sdoh_ray.training.crossval import crossval
    from sdoh_ray.training.experiment import Experiment
    from sdoh_ray.training.settings import load_settings

    with display.progress("Starting") as show:
        experiment = Experiment(data, output, load_settings(preset, overrides or ()), workers, address, encoding, show)
        summary = crossval(experiment, folds, repeats)
    header = ["min", "max", "mean", "std"]
    display.table(["metric", *header], [[name, *map(row.get, header)] for name, row in summary["metrics"].items()])
    if summary["rare"]:
        display.say(f"Too few examples of {', '.join(summary['rare'])}. A fold with none leaves it out of its macro.")
    display.say(f"Wrote folds.csv, predictions.parquet and summary.json in {output}")


def ablate(
    data: o.Data,
    output: Annotated[str, Option("--output", "-o", help="A new folder or URL, or an earlier run's to finish.")],
    preset: o.Preset = "encoder",
    overrides: o.Overrides = None,
    features: Annotated[
        list[str] | None,
        Option(help="A set to try, such as pos,dep or none; repeat it. Default: none, each of the preset's, and all."),
    ] = None,
    seeds: Annotated[int, Option(min=1, help="Runs of each set.")] = 3,
    splits: o.Splits = None,
    address: o.Address = None,
    encoding: o.Encoding = "utf-8",
) -> None:
    """Train an encoder with each set of features, and compare them."""
    from sdoh_ray.cli import display
    from sdoh_ray.training.ablation import ablate
    from sdoh_ray.training.experiment import Experiment
    from sdoh_ray.training.settings import load_settings

    with display.progress("Starting") as show:
        experiment = Experiment(data, output, load_settings(preset, overrides or ()), 1, address, encoding, show)
        rows = ablate(experiment, features or (), seeds, splits)
    display.table(list(rows[0]), [list(row.values()) for row in rows])
    display.say(f"Wrote runs.csv, curves.csv and curves.svg in {output}")
