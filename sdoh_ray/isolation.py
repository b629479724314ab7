"""Keep one bad text from failing the batch that it is in."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Result = TypeVar("Result")


def isolated(
    work: Callable[[Any], Result],
    batch: Any,
    check: Callable[[Exception], None],
    instead: Callable[[Any, str], Result],
) -> Iterator[Result]:
    """The results of `work` on a list or table, whose parts are halved for as long as they fail.

    `check` sees each failure, and raises if the model is to blame. `instead` answers for an item that fails
    alone. It gets only the error's name, since the message may quote a note.
    """
    try:
        result = work(batch)
    except Exception as error:
        failure = error
    else:
        yield result
        return
    check(failure)
    if len(batch) == 1:
        yield instead(batch, type(failure).__name__)
    else:
        for half in batch[: len(batch) // 2], batch[len(batch) // 2 :]:
            yield from isolated(work, half, check, instead)
