"""One page: how common each category and tag is, and a sample of the findings."""

import sqlite3
from heapq import nsmallest
from pathlib import Path
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sdoh_ray.batch.exports.scored import Row, ScoredRun, lot, tag_name
from sdoh_ray.evaluation.page import render, svg

SAMPLE = 10  # findings per category
_ADVERSE, _OTHER = "#b4432f", "#8fb0d1"
_UNITS = {"notes": "note_id, patient_id", "patients": "patient_id"}


class Count(NamedTuple):
    """How many notes or patients have a finding, and how many an adverse one."""

    found: int = 0
    adverse: int = 0


def write_page(run: ScoredRun, path: Path) -> list[str]:
    ids = ["note_id", "patient_id"]
    with run.database(notes=ids, findings=[*ids, "category", "attribute", "adverse"]) as database:
        units = {unit: _prevalence(database, key, list(run.summary["categories"])) for unit, key in _UNITS.items()}
        tags = {
            tag_name(row): Count(row["found"], row["adverse"] or 0)
            for row in database.execute(
                "SELECT category, attribute, count(*) AS found, sum(adverse) AS adverse FROM findings GROUP BY 1, 2"
            )
        }
    page = render(
        Path(__file__).with_suffix(".html"),
        summary=run.summary,
        has_text=run.has_text,
        units=[
            (unit, total, counts, _bars(counts, f"share of {unit}", total))
            for unit, (total, counts) in units.items()
            if total
        ],
        tags=_bars(tags, "findings") if tags else None,
        sample=_sample(run),
        tag_name=tag_name,
    )
    path.write_text(page, "utf-8")
    return [f"prevalence among {units['notes'][0]:,} notes, and a sample of the findings."]


def _prevalence(database: sqlite3.Connection, key: str, categories: list[str]) -> tuple[int, dict[str, Count]]:
    known = f"{key.partition(',')[0]} IS NOT NULL"
    (total,) = database.execute(f"SELECT count(*) FROM (SELECT DISTINCT {key} FROM notes WHERE {known})").fetchone()
    counted = database.execute(
        "SELECT category, count(*), coalesce(sum(adverse), 0) FROM "
        f"(SELECT category, max(adverse) AS adverse FROM findings WHERE {known} GROUP BY category, {key}) GROUP BY 1"
    )
    return total, dict.fromkeys(categories, Count()) | {category: Count(*count) for category, *count in counted}


def _sample(run: ScoredRun) -> dict[str, list[Row]]:
    sample: dict[str, list[Row]] = {category: [] for category in run.summary["categories"]}
    for part in run.parts("findings"):
        for category, kept in sample.items():
            kept += (finding for finding in part if finding["category"] == category)
            kept[:] = nsmallest(SAMPLE, kept, lambda f: lot(f"{f['note_id']} {f['start']} {f['attribute']}"))
    return sample


def _bars(counts: dict[str, Count], label: str, total: int | None = None) -> Markup:
    figure = Figure(figsize=(7, 0.7 + 0.27 * len(counts)))
    axes = figure.subplots()
    rows = range(len(counts))
    found, adverse = np.array(list(counts.values())).T / (total or 1)
    bars = axes.barh(rows, found, color=_OTHER, label="any")
    axes.barh(rows, adverse, color=_ADVERSE, label="adverse")
    axes.bar_label(bars, fmt="{:.1%}" if total else "{:,.0f}", padding=3)
    axes.set_yticks(rows, list(counts), parse_math=False)
    axes.set(xlabel=label, xlim=(0, 1.12 * found.max() or 1), ylim=(len(rows) - 0.4, -0.6))
    if total:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return svg(figure)
