"""Progress on standard error, and results on standard output."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

# Markup is off because ids, paths and sentences are users' text.
_out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
_err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)
_LOG_SECONDS = 10


def say(text: str) -> None:
    _out.print(text)


def note(text: str) -> None:
    _err.print(text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column, name in enumerate(header):
        grid.add_column(name, justify="right" if column else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row))
    _out.print(grid, "", sep="\n", soft_wrap=False)


@contextmanager
def progress(first: str) -> Iterator[Callable[..., None]]:
    """Yields `show(text, done, total)`: a bar on a terminal, and else a line every few seconds."""
    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=_err, transient=True, disable=not _err.is_terminal) as bar:
        task = bar.add_task(first, total=None)
        logged_at = -float("inf")

        def show(text: str, done: float = 0, total: float | None = None) -> None:
            nonlocal logged_at
            bar.update(task, description=text, completed=done, total=total)
            if not _err.is_terminal and time.monotonic() - logged_at > _LOG_SECONDS:
                note(text)
                logged_at = time.monotonic()

        yield show
