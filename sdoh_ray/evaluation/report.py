"""An evaluation as tables and remarks, for the terminal and for one HTML page."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from sdoh_ray.evaluation.metrics import NONE, RARE
from sdoh_ray.evaluation.page import TEMPLATES, render, svg

Table = tuple[list[str], list[list[Any]]]
_HEADER = ["precision", "recall", "F1", "95% interval", "count"]


def tables(result: dict[str, Any]) -> dict[str, Table]:
    paper = [_row(f"{name}, with {NONE}", scores) for name, scores in result["with_none"].items()]
    shown = {"Categories": (["category", *_HEADER], [*_rows(result), _row("any", result["any"]), *paper])}
    if "adverse" in result:
        shown["Adverse findings"] = (["adverse", *_HEADER], _rows(result["adverse"], with_none=False))
    if "attributes" in result:
        shown["Attributes"] = (["tag", *_HEADER], _rows(result["attributes"], with_none=False))
    if "without_repeats" in result:
        shown["Test rows that are not in training"] = (["not in training", *_HEADER], _rows(result["without_repeats"]))
    if len(result["stages"]) > 1:
        shown["Stages"] = (
            ["stage", "sentences", "passed", "true labels lost", "seconds"],
            [
                [name, s["sentences"], s["passed"], s.get("lost", ""), s["seconds"]]
                for name, s in result["stages"].items()
            ],
        )
    return shown


def remarks(result: dict[str, Any]) -> list[str]:
    lines = [f"{result['sentences_per_second']:,.0f} sentences a second."]
    lines.append(f"* marks fewer than {RARE} examples, which say little. With none, a label is left out of macro.")
    if flips := result.get("flips"):
        low, high = flips["interval"]
        lines.append(
            f"Adding race and gender changed the categories of {flips['rate']:.1%} of {flips['pairs']} pairs "
            f"({low:.1%} to {high:.1%})."
        )
    if result["unanswered"]:
        lines.append(f"{result['unanswered']} replies could not be parsed. Their labels count as missed.")
    if "seen_in_training" in result:
        lines.append(
            f"{result['seen_in_training']} of the {result['sentences']} test sentences also stand in training."
        )
    return lines


def write_report(folder: Path, result: dict[str, Any], errors: list[dict]) -> None:
    (folder / "metrics.json").write_text(json.dumps(result, indent=2) + "\n", "utf-8")
    page = render(
        TEMPLATES / "evaluation.html",
        result=result,
        tables=tables(result),
        remarks=remarks(result),
        errors=errors,
        plot=svg(_plot(result)),
    )
    (folder / "report.html").write_text(page, "utf-8")


def _rows(scores: dict[str, Any], with_none: bool = True) -> list[list[Any]]:
    labels = [_row(name, own) for name, own in scores["labels"].items() if with_none or name != NONE]
    return labels + [_row(name, scores[name]) for name in ("micro", "macro", "weighted")]


def _row(name: str, scores: dict[str, Any]) -> list[Any]:
    interval = "{:.2f} to {:.2f}".format(*scores["f1_interval"]) if "f1_interval" in scores else ""
    flag = " *" if scores.get("rare") else ""
    return [
        name + flag,
        scores["precision"],
        scores["recall"],
        scores["f1"],
        interval,
        scores.get("support", ""),
    ]


def _plot(result: dict[str, Any]) -> Figure:
    labels = {name: scores for name, scores in result["labels"].items() if name != NONE}
    figure = Figure(figsize=(9, 0.9 + 0.35 * len(labels)))
    f1, balance = figure.subplots(1, 2, sharey=True)
    rows = range(len(labels))
    f1.barh(rows, [scores["f1"] for scores in labels.values()], color="#7ea6d8")
    f1.hlines(rows, *zip(*(scores["f1_interval"] for scores in labels.values()), strict=True), color="#1c2430")
    f1.set(xlim=(0, 1), xlabel="F1, with its interval", ylim=(len(labels) - 0.4, -0.6))
    f1.set_yticks(rows, list(labels), parse_math=False)
    for measure, marker in (("precision", "o"), ("recall", "x")):
        balance.plot([scores[measure] for scores in labels.values()], rows, marker, label=measure, clip_on=False)
    balance.set(xlim=(0, 1), xlabel="precision and recall")
    balance.legend(frameon=False)
    return figure
