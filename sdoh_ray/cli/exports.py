"""The commands that take results and models elsewhere."""

from typing import Annotated, Literal

from typer import Argument, Option

from sdoh_ray.cli import options as o


def export(
    run: Annotated[str, Argument(metavar="OUT", help="The folder or URL of a finished `sdoh score`.")],
    to: Annotated[Literal["patients", "omop", "html", "review"], Option(help="What to make.")],
    output: Annotated[str, Option("--output", "-o", help="A new .csv, .parquet or .html file, or its URL.")],
    no_text: Annotated[bool, Option("--no-text", help="Keep all note text out of the file.")] = False,
    rows: Annotated[int, Option(min=1, help="How many sentences a review holds.")] = 200,
) -> None:
    """Turn findings into a table of patients, OMOP's NOTE_NLP, a page, or sentences to review."""
    from sdoh_ray.batch.exports.export import export
    from sdoh_ray.cli import display

    lines = export(run, to, output, not no_text, rows)
    display.say(f"Wrote {output}: " + "\n".join(lines))


def bundle(model: Annotated[str, Argument(help="`starter`, or a model's folder or URL.")], output: o.Output) -> None:
    """Copy a model with all that it needs, for a machine on a closed network."""
    from sdoh_ray.bundle import bundle
    from sdoh_ray.cli import display

    with display.progress("Fetching and copying"):
        size = bundle(model, output)
    display.say(f"Wrote {output} ({size / 1e6:,.1f} MB). Copy it across, and give it to --model there.")
