"""spaCy pipelines as extractors, in this interpreter or in another."""

import json
import subprocess
import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from sdoh_ray.errors import SentenceError, first_line, require
from sdoh_ray.features import worker
from sdoh_ray.features.extractor import MARKS, Extractor, Resource


class Tagger(Extractor):
    def __init__(self, resource: Resource) -> None:
        self.resource = resource
        columns = ["pos", "dep", "spans"] if resource.key == "spacy" else ["spans"]
        if not resource.python:
            require("spacy", "spacy")
        self.pipeline: worker.Pipeline | _Piped
        try:
            with warnings.catch_warnings(action="ignore"):
                self.pipeline = (
                    _Piped(resource.python, resource.name, columns)
                    if resource.python
                    else worker.Pipeline(resource.name, columns)
                )
        except Exception as error:  # a pipeline can bring code of its own
            cause = first_line(error).partition(". ")[0]
            raise resource.unusable(f"({resource.name}) does not load: {cause}") from None
        about: dict[str, Any] = self.pipeline.about
        self.path, self.library = Path(about["path"]), about["library"]
        self.values: dict[str, list[str]] = about["values"]

    def __call__(self, texts: Sequence[str]) -> pa.Table:
        try:
            marks = self.pipeline.mark(list(texts))
        except Exception as error:
            cause = error if isinstance(error, ChildProcessError) else type(error).__name__  # never the text
            raise SentenceError(
                f"The pipeline {self.resource.name} failed on a sentence ({cause}). "
                "Check that it runs by itself, and has enough memory."
            ) from None
        return pa.table(
            {name: pa.array([list(map(tuple, row)) for row in rows], MARKS) for name, rows in marks.items()}
        )


class _Piped:
    """A `worker.Pipeline` in a process of another interpreter, which ends when this one does."""

    def __init__(self, python: str, name: str, columns: list[str]) -> None:
        self.command = [python, "-I", worker.__file__, name, *columns]  # -I keeps our packages out of it
        self.about = self._start()

    def _start(self) -> dict[str, Any]:
        self.process = subprocess.Popen(
            self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self.stop = weakref.finalize(self, _stop, self.process)
        return self._exchange(b"")

    def mark(self, texts: list[str]) -> dict[str, list]:
        if self.process.poll() is not None:
            self.stop()
            self._start()
        return self._exchange(json.dumps(texts).encode() + b"\n")

    def _exchange(self, request: bytes) -> Any:
        assert self.process.stdin and self.process.stdout
        try:
            self.process.stdin.write(request)
            self.process.stdin.flush()
            reply = json.loads(self.process.stdout.readline())
        except (OSError, ValueError):
            self.stop()
            raise ChildProcessError(f"{self.command[0]} stopped without an answer") from None
        except BaseException:  # after an interrupt, the next request would get this one's reply
            self.stop()
            raise
        if "error" in reply:
            raise ChildProcessError(reply["error"])
        return reply["result"]


def _stop(process: subprocess.Popen) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
