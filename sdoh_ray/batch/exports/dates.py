"""Put dates in order, as users wrote them, without guessing which number is the month."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache

_TIME = re.compile(r"(?<=\d)(T|,? +|:)\d\d?:\d\d.*")
_YEAR_LAST = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})")
_PLAIN = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d%b%Y")


def is_day_first(dates: Iterable[str]) -> bool | None:
    """Whether dates such as 01/02/2024 start with the day. None unless the others show it, and agree."""
    shown = set()
    for written in dates:
        if match := _YEAR_LAST.match(written.strip()):
            first, second = int(match[1]), int(match[2])
            if (first > 12) != (second > 12):
                shown.add(first > 12)
    return shown.pop() if len(shown) == 1 else None


def first_and_last(dates: Collection[str], day_first: bool | None) -> tuple[str, str] | None:
    """Two of the distinct `dates`, or None if their order cannot be told."""
    if len(dates) == 1:
        return min(dates), min(dates)
    days = [(day, written) for written in dates if (day := _day(_TIME.sub("", written.strip()), day_first))]
    return (min(days)[1], max(days)[1]) if days and len(days) == len(dates) else None


@lru_cache(2**16)
def _day(text: str, day_first: bool | None) -> date | None:
    with suppress(ValueError):
        return date.fromisoformat(text)
    forms: Iterable[str] = _PLAIN
    if _YEAR_LAST.fullmatch(text):
        forms = [form for form, order in (("%d %m %Y", True), ("%m %d %Y", False)) if day_first in (order, None)]
    days = set()
    for form in forms:
        with suppress(ValueError):
            days.add(datetime.strptime(re.sub(r"[-/., ]+", " ", text), form).date())
    return days.pop() if len(days) == 1 else None
