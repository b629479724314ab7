"""The figures of docs/starter.md.

    python benchmarks/accuracy.py WORK GUEVARA_FOLDER [MODEL]

WORK is the folder that recipe/prepare.py wrote. GUEVARA_FOLDER holds the synthetic files of Guevara et al.
"""

import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from common import row

import sdoh_ray
from sdoh_ray.data.labelled import read_examples
from sdoh_ray.evaluation.evaluate import evaluate


def f1(scores: dict) -> str:
    if scores.get("support") == 0:
        return ""
    return "{:.3f} ({:.2f} to {:.2f})".format(scores["f1"], *scores["f1_interval"])


def findings(model: sdoh_ray.Cascade, texts: list[str]) -> set[tuple]:
    return {(i, f.category, f.attribute) for i, found in enumerate(model.classify(texts)) for f in found}


def main(work: Path, guevara: Path, name: str = "starter") -> None:
    model, plain = sdoh_ray.load(name), sdoh_ray.load(name, precise=True)
    sets = {
        "real notes": work / "real_test.csv",
        "written notes": work / "written_test.csv",
        "Guevara's 480": guevara / "Partial_Iteration_2_annotated.csv",
        "SHADR": guevara / "Partial_Iteration_2_demographic_annotated.csv",
    }
    data = {title: read_examples([str(path)]) for title, path in sets.items()}
    *results, shadr = (evaluate(model, *given)[0] for given in data.values())
    row("F1", *list(sets)[:3])
    for category in model.labeller.labels.categories:
        row(category, *(f1(result["labels"][category]) for result in results))
    for average in ("micro", "macro"):
        row(average, *(f1(result[average]) for result in results))
        row(f"{average}, adverse only", *(f1(result["adverse"][average]) for result in results))
    for tag in list(results[1]["attributes"]["labels"])[:-1]:
        row(tag, *(f1(result["attributes"]["labels"][tag]) for result in results[:2]))
    five = [scores["f1"] for label, scores in results[2]["labels"].items() if label not in ("parent", "no SDoH")]
    print(f"Guevara's 480 without parent: macro-F1 {np.mean(five):.3f}. SHADR: {shadr['flips']}")

    row("findings that score", "count", "mean score", "right")
    examples = data["real notes"][0] + data["written notes"][0]
    scored = {
        (i, found.category): (found.score, any(tag.startswith(found.category) for tag in examples[i].tags))
        for i, own in enumerate(model.classify(example.text for example in examples))
        for found in own
    }
    score, right = np.array(list(scored.values())).T
    for low, high in pairwise((0, 0.9, 0.99, 1)):
        within = (score > low) & (score <= high)
        row(f"up to {high}", within.sum(), f"{score[within].mean():.3f}", f"{right[within].mean():.3f}")

    for title in ("real notes", "written notes"):
        texts = [example.text for example in data[title][0]]
        kept, everything, exact = (findings(m, texts) for m in (model, replace(model, gates={}), plain))
        print(f"{title}: the screen kept {len(kept)} of the labeller's {len(everything)} findings; ", end="")
        print(f"{len(kept ^ exact)} differ from fp32's {len(exact)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
