"""Read labelled sentences, in our form, Guevara's, PhysioNet's or SHADR's."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sdoh_ray.cascade import is_unicode
from sdoh_ray.data.files import Record, Source, column_key, find_sources, read_records
from sdoh_ray.errors import UserError
from sdoh_ray.labels import BINARY, SDOH, LabelSet

UNSURE = "?"  # in place of tags: leave this sentence out
_TEXT = ("text", "original_sentence")
_COLUMNS = {
    *_TEXT,
    "tags",
    "label",
    "adverse",
    "note_id",
    "patient_id",
    "demographic_inserted",
}
_ADVERSE = {"adverse": True, "nonadverse": False, "non-adverse": False}
_NO_TAG = ("", "<no_sdoh>")  # the second is SHADR's
_FORMULA = re.compile(r"'*\s*[=+\-@]")


@dataclass(frozen=True)
class Example:
    """A labelled sentence. A tag may be a bare category, for which `adverse` may still say something."""

    text: str = field(repr=False)  # so that no log line can show it
    tags: tuple[str, ...]
    adverse: tuple[tuple[str, bool], ...] = ()
    group: str | None = None  # its patient, or else its note
    variant: str | None = field(default=None, repr=False)  # the same sentence with a race and gender added
    source: str = field(default="", compare=False)
    row: int = field(default=0, compare=False)  # its line in `source`
    number: int = field(default=0, compare=False)  # its place among all rows of the files, from 0


def guarded(cell: str) -> str:
    """A cell that no spreadsheet takes for a formula. `read_examples` takes the guard off again."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def read_examples(
    inputs: Iterable[str], labels: LabelSet | None = None, encoding: str = "utf-8"
) -> tuple[list[Example], LabelSet]:
    """The sentences of the files, joined, and their label set.

    Without `labels`, that is the SDoH set, unless no tag belongs to it: then each tag is a category.
    """
    examples: list[Example] = []
    number = 0
    for source in find_sources(inputs):
        if source.format == "txt":
            raise UserError(f"{source.uri} is plain text. Give a table with the columns text and tags.")
        columns = _COLUMNS | set((labels or SDOH).tags)
        for record in read_records(source, _TEXT, columns, encoding):
            example = _example(source, record, number, labels or SDOH)
            number += 1
            if example.text and UNSURE not in example.tags:
                examples.append(example)
    if not examples:
        raise UserError("The data holds no labelled sentences. Give a table with the columns text and tags.")

    seen = {tag for example in examples for tag in example.tags}
    if labels is None:
        is_own = seen and not any(tag.partition("_")[0] in SDOH.categories for tag in seen)
        labels = LabelSet(categories=dict.fromkeys(sorted(seen))) if is_own else SDOH
    for example in examples:
        for tag in example.tags:
            if tag not in labels.tags:
                # A shifted column would put note text here, so only a plausible tag is quoted.
                shown = f" {tag!r}" if re.fullmatch(r"[a-z]+(_[a-z]+)?", tag) else ""
                raise UserError(
                    f"{example.source}, row {example.row}: unknown tag{shown}. The categories are "
                    f"{', '.join(labels.categories)}; correct it. For tags of your own, train with --set labels=FILE "
                    "and evaluate with that --model."
                )
    return examples, labels


def _example(source: Source, record: Record, number: int, labels: LabelSet) -> Example:
    def mistake(problem: str) -> UserError:
        return UserError(f"{source.uri}, row {record.row}: {problem}.")

    if record.problem:
        raise mistake(record.problem)
    fields = record.fields
    if not any(name in fields for name in _TEXT):
        raise mistake("it has no field `text`. Add or rename one")
    text = _text(next((fields[name] for name in _TEXT if fields.get(name)), ""))
    variant = _text(fields.get("demographic_inserted") or "")
    if not is_unicode(text + variant):
        raise mistake("the text does not decode. Give its encoding with --encoding")

    adverse: list[tuple[str, bool]] = []
    if "tags" in fields:
        tags = _cells(fields["tags"])
    elif "label" in fields:
        tags, marks = _cells(fields["label"]), _cells(fields.get("adverse"))
        if not set(marks) <= set(_ADVERSE):
            raise mistake("give `adverse` or `nonadverse` for each label")
        marks = marks * len(tags) if len(marks) == 1 else marks
        if len(marks) == len(tags):  # one of Guevara's rows has a mark too many, which leaves it unknown
            adverse = [(tag, _ADVERSE[mark]) for tag, mark in zip(tags, marks, strict=True)]
    elif flags := {name: str(fields[name] or 0).strip().lower() for name in labels.tags if name in fields}:
        if not set(flags.values()) <= {"", "0", "0.0", "false", "1", "1.0", "true"}:
            raise mistake("a tag's column must hold 0 or 1")
        tags = [name for name, flag in flags.items() if flag in ("1", "1.0", "true")]
    else:
        raise mistake("it has no labels. Add a column `tags`, left empty for none")

    group = next(
        (f"{key}={_text(fields[key])}" for key in ("patient_id", "note_id") if fields.get(key) not in (None, "")),
        None,
    )
    return Example(
        text, tuple(sorted(set(tags))), tuple(adverse), group, variant or None, source.uri, record.row, number
    )


def _text(cell: Any) -> str:
    text = " ".join(str(cell).split())
    return text.removeprefix("'") if _FORMULA.match(text) else text


def _cells(value: Any) -> list[str]:
    cells = value if isinstance(value, list) else re.split(r"[,;|\n]", str(value or ""))
    return [key for cell in cells if (key := column_key(str(cell))) not in _NO_TAG]


def category_matrix(examples: Sequence[Example], labels: LabelSet) -> np.ndarray:
    """Which categories each example has."""
    return targets(examples, labels)[:, : len(labels.categories)] == 1


def targets(examples: Sequence[Example], labels: LabelSet) -> np.ndarray:
    """What each output of `labels` should be: 1, 0, or NaN where the row does not say.

    An attribute is known only where its category is present and tagged in that detail.
    """
    if labels == BINARY:
        return np.array([[bool(example.tags)] for example in examples], np.float32)
    columns = {name: column for column, name in enumerate(labels.tags)}
    wanted = np.full((len(examples), len(columns)), np.nan, np.float32)
    wanted[:, : len(labels.categories)] = 0
    for row, example in enumerate(examples):
        for category, adverse in example.adverse:
            if (category, not adverse) not in example.adverse:
                ruled_out = [c for c in labels.attribute_columns(category) if labels.outputs[c].adverse != adverse]
                wanted[row, ruled_out] = 0
        # A tag that training never saw still shows its category.
        names = [name if name in columns else name.rpartition("_")[0] for name in example.tags]
        tags = [labels.tags[name] for name in names if name in columns]
        for tag in tags:
            if tag.attribute:
                wanted[row, labels.attribute_columns(tag.category)] = 0
        wanted[row, [columns[name] for tag in tags for name in (tag.category, tag.name)]] = 1
    return wanted
