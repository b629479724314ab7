"""How much of the data each feature marks, and Figure 2 of Landes et al.: sentences by number of concepts."""

import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from upath import UPath

from sdoh_ray.features.catalogue import FEATURES
from sdoh_ray.features.featurize import Features
from sdoh_ray.storage import write_whole


def coverage(features: Features, texts: Sequence[str]) -> dict[str, Any]:
    """Counts over `texts`, repeats included."""
    place = {text: number for number, text in enumerate(features.texts)}
    counts = {name: [len(marks[place[text]]) for text in texts] for name, marks in features.marks.items()}
    report: dict[str, Any] = {
        "sentences": len(texts),
        "distinct": len(place),
        "features": {
            name: {
                "columns": config.width,
                "marked": int(np.count_nonzero(counts[name])),
                "computed": features.computed[FEATURES[name].keys[0]],
            }
            for name, config in features.configs.items()
        },
    }
    if "cui" in counts:
        report["concepts"] = {
            "distinct": len(features.vectors),
            "defined": sum(not concept.endswith(":") for concept in features.vectors),
            "sentences_by_count": np.bincount(counts["cui"]).tolist(),
        }
    return report


def write_coverage(report: dict[str, Any], folder: UPath) -> None:
    write_whole(folder / "coverage.json", json.dumps(report, indent=2).encode() + b"\n")
    if "concepts" in report:
        write_whole(folder / "concepts.png", _histogram(report["concepts"]["sentences_by_count"]))


def _histogram(sentences: list[int]) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.bar(range(len(sentences)), sentences), fmt="{:,.0f}", fontsize=8)
    axes.set(xlabel="Concepts linked in the sentence", ylabel="Sentences")
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=150)
    return image.getvalue()
