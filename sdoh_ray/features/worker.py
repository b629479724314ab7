"""Mark sentences with a spaCy pipeline.

As a script, `python worker.py PIPELINE COLUMN...` serves that over standard input and output, a line of JSON
each way. Its interpreter may be an older one that has only spaCy, so this file imports nothing else.
"""

from __future__ import annotations

import json
import os
import sys
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

# The 17 tags of Universal Dependencies.
_POS = "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ SYM VERB X"
_DEPTHS = 12  # deeper tokens share a column


class Pipeline:
    """Every component runs whatever is asked for, since tags and entities depend on the parse."""

    def __init__(self, name: str, columns: list[str]) -> None:
        import spacy

        if spacy.util.is_package(Path(name).name):  # a bundled copy needs the components that it defines
            import_module(Path(name).name)
        self.nlp = spacy.load(name)
        self.columns = columns
        trial = self.nlp("She lives alone.")
        self.about = {
            "path": str(self.nlp.path),
            "library": spacy.__version__,
            "values": {
                "pos": _POS.split() if trial.has_annotation("POS") else [],
                "dep": list(map(str, range(_DEPTHS))) if trial.has_annotation("DEP") else [],
                "spans": self._span_labels(),
            },
        }

    def _span_labels(self) -> list[str]:
        found: set[str] = set()
        for component, labels in self.nlp.pipe_labels.items():
            assigns = self.nlp.get_pipe_meta(component).assigns
            if not assigns or {"doc.ents", "doc.spans"}.intersection(assigns):
                found.update(labels)
        return sorted(found)

    def mark(self, texts: list[str]) -> dict[str, list]:
        marks: dict[str, list] = {column: [] for column in self.columns}
        for doc in self.nlp.pipe(texts):
            for column, rows in marks.items():
                rows.append(_marks(doc, column))
        return marks


def _marks(doc: Any, column: str) -> list[tuple[int, int, str]]:
    if column == "spans":
        spans = [*doc.ents, *(span for group in doc.spans.values() for span in group)]
        return sorted({(span.start_char, span.end_char, span.label_) for span in spans})
    return [(token.idx, token.idx + len(token), token.pos_ if column == "pos" else _depth(token)) for token in doc]


def _depth(token: Any) -> str:
    return str(len(list(islice(token.ancestors, _DEPTHS))))


def _serve(name: str, *columns: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a pipeline prints must not pass for a reply

    def reply(**message: object) -> None:
        print(json.dumps(message), file=replies, flush=True)

    try:
        pipeline = Pipeline(name, list(columns))
    except Exception as error:
        reply(error=str(error))
        return
    reply(result=pipeline.about)
    for line in sys.stdin:
        try:
            reply(result=pipeline.mark(json.loads(line)))
        except Exception as error:
            reply(error=type(error).__name__)  # its message may quote the text


if __name__ == "__main__":
    _serve(*sys.argv[1:])
