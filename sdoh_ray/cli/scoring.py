"""The commands that use a model on notes."""

import shlex
import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from sdoh_ray.cli import options as o

if TYPE_CHECKING:
    from sdoh_ray.data.notes import Reading

_NoText = Annotated[bool, Option("--no-text", help="Keep all note text out of the output.")]


def classify(
    sentences: Annotated[list[str] | None, Argument(help="Default: the lines of standard input.")] = None,
    model: o.Model = "starter",
    as_json: Annotated[bool, Option("--json", help="A JSON object per sentence, one to a line.")] = False,
) -> None:
    """Tag sentences."""
    import json
    from dataclasses import asdict

    from sdoh_ray.labels import Tag
    from sdoh_ray.loading import load

    cascade = load(model)
    sentences = sentences or [line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n") for line in sys.stdin.buffer]
    for sentence, findings in zip(sentences, cascade.classify(sentences), strict=True):
        if as_json:
            print(json.dumps({"sentence": sentence, "findings": list(map(asdict, findings))}))
        else:
            tags = [
                f"{Tag(f.category, f.attribute, f.adverse).name} {f.score:.2f}{' adverse' if f.adverse else ''}"
                for f in findings
            ]
            print(sentence, *(tags or ["no findings"]), sep="\n  ")


def score(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Notes: files, folders, patterns or URLs.")],
    output: Annotated[str, Option("--output", "-o", help="A new folder or URL, or an earlier run's to resume.")],
    model: o.Model = "starter",
    text_column: o.TextColumn = None,
    id_column: o.IdColumn = None,
    patient_column: o.PatientColumn = None,
    date_column: o.DateColumn = None,
    encoding: o.Encoding = "utf-8",
    sentences: o.Sentences = False,
    no_text: _NoText = False,
    address: o.Address = None,
    actors: Annotated[int | None, Option(min=1, help="CPU actors. Default: one per core of the cluster.")] = None,
) -> None:
    """Score notes into a folder of findings. The same command resumes, and adds new files."""
    from sdoh_ray.batch.run import score
    from sdoh_ray.cli import display
    from sdoh_ray.data.notes import Reading
    from sdoh_ray.loading import load

    reading = Reading(text_column, id_column, patient_column, date_column, encoding, sentences)
    cascade = load(model)
    with display.progress("Starting") as show:
        summary = score(
            inputs,
            output,
            cascade,
            reading,
            keep_text=not no_text,
            address=address,
            actors=actors,
            on_block=lambda tally: show(
                f"Scoring: {tally['notes']:,.0f} notes, {tally['split.sentences']:,.0f} sentences"
            ),
        )
    display.say(
        f"Scored {summary['notes_scored']:,} notes ({summary['sentences']:,} sentences) "
        f"in {sum(summary['seconds'].values()):.1f} s: "
        f"{summary['findings']:,} findings, in {output.rstrip('/')}/findings\n"
    )
    display.table(("category", "findings"), [(name, f"{n:,}") for name, n in summary["categories"].items()])
    if summary["audit"]:
        display.say(_audit_line(summary, model, inputs, reading))
    if summary["notes_rejected"]:
        from sdoh_ray.batch.exports.scored import ScoredRun

        display.say(f"Rejected {summary['notes_rejected']:,} notes. {output.rstrip('/')}/rejected says which, and why.")
        display.say(f"The first: {next(ScoredRun(output).rows('rejected', ['reason']))['reason']}.")
        raise Exit(3)


def _audit_line(summary: dict[str, Any], model: str, inputs: list[str], reading: "Reading") -> str:
    audit = summary["audit"]
    if audit["verdict"] == "too small to tell":
        return "Audit: this run is too small to tell how much the gates lost."
    line = (
        f"Audit: the gates lost about {audit['lost']:.1%} of the findings "
        f"(95% interval {audit['low']:.1%} to {audit['high']:.1%}; the budget is {audit['budget']:.1%})."
    )
    if audit["verdict"] == "exceeded":
        command = ["sdoh", "cascade", "--labeller", model, "--notes", *inputs, "-o", "recalibrated"]
        command += ["--text-column", reading.text_column] if reading.text_column else []
        command += ["--id-column", reading.id_column] if reading.id_column else []
        command += ["--patient-column", reading.patient_column] if reading.patient_column else []
        command += ["--encoding", reading.encoding] if reading.encoding != "utf-8" else []
        command += ["--sentences"] if reading.sentences else []
        command += ["--budget", str(audit["budget"]), *([] if "screen" in summary["stages"] else ["--no-screen"])]
        line += "\nThe budget is exceeded. Recalibrate on these notes, then score with --model recalibrated:\n  "
        line += shlex.join(command)
    return line
