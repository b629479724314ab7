"""CSV and its kin: find the header, and read rows so that a stray quote mark costs one row at most."""

import csv
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

TITLE_LINES = 30  # how far down a header is looked for
_UNQUOTED = "\t|"  # databases write these files with no quoting, so a quote mark may be part of the text
_ID = re.compile(r"(?=\D*\d)\w([\w.:/-]{0,99}\w)?")

csv.field_size_limit(2**26)  # bounds what an unclosed quote can pull into memory


class Header(NamedTuple):
    names: list[str]
    separator: str
    spaced: bool  # a space follows each separator
    end: int  # its last line, from 1


def find_header(top: Sequence[str], separators: str, key: Callable[[str], str], columns: Collection[str]) -> Header:
    """The first of the lines, and of the separators, that names the most of `columns`."""

    def read(skip: int, separator: str) -> Header:
        reader = csv.reader(top[skip:], delimiter=separator, skipinitialspace=True)
        try:
            names = list(map(key, next(reader)))
        except csv.Error:
            names = []
        spaced = 0 < top[skip].count(separator) == top[skip].count(f"{separator} ")
        return Header(names, separator, spaced, skip + reader.line_num)

    headers = (read(skip, separator) for skip in range(len(top)) for separator in separators)
    return max(headers, key=lambda header: len(set(header.names).intersection(columns)))


def read_rows(lines: Iterator[str], header: Header) -> Iterator[tuple[int, list[str], str | None]]:
    """The first line, cells and problem of each row below the header. Empty rows are left out."""
    width = len(header.names)
    adrift = False  # below a broken row, lines may be the rest of its text
    for row, cells, is_broken in _split(lines, header):
        if is_broken:
            adrift = adrift or is_id(cells[0])
            yield row, cells, "broken quoting: close the cell, and double the quote marks inside it"
        elif not any(map(str.strip, cells)):
            continue
        elif adrift and not (is_id(cells[0]) and len(cells) >= width):
            yield row, cells, "it seems to continue a row above, whose quoting is broken"
        elif any(map(str.strip, cells[width:])):
            yield (
                row,
                cells,
                f"{len(cells)} cells under a header of {width}: quote cells that hold a separator",
            )
        else:
            adrift = False
            yield row, cells, None


def is_id(cell: str) -> bool:
    """Whether a cell looks like an id, and not like a piece of a note."""
    return _ID.fullmatch(cell) is not None


def _split(lines: Iterator[str], header: Header) -> Iterator[tuple[int, list[str], bool]]:
    """Where quoting is broken, one line is given up, and the lines that it swallowed are read again."""
    taken: list[str] = []
    again: deque[str] = deque()

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, ""):
            taken.append(line)
            yield line

    row = header.end + 1
    while True:
        try:
            for cells in csv.reader(feed(), delimiter=header.separator, skipinitialspace=header.spaced, strict=True):
                if len(taken) > 1 and all(_is_plain_row(line, header) for line in taken if line.strip()):
                    break  # two unrelated quote marks paired up, across rows
                yield row, cells, False
                row += len(taken)
                taken.clear()
            else:
                return
        except csv.Error:
            pass
        if cells := _plain_cells(taken[0], header):
            yield row, cells, False
        else:
            yield row, [cell.strip('"') for cell in taken[0].split(header.separator)], True
        row += 1
        again.extendleft(reversed(taken[1:]))
        taken.clear()


def _plain_cells(line: str, header: Header) -> list[str]:
    """A line's cells with quote marks as text, if it can be a row of a file that quotes nothing."""
    if header.separator not in _UNQUOTED:
        return []
    cells = line.rstrip("\r\n").split(header.separator)
    return cells if len(cells) == len(header.names) and sum(c.startswith('"') for c in cells) < 2 else []


def _is_plain_row(line: str, header: Header) -> bool:
    cells = _plain_cells(line, header)
    return len(cells) > 1 and is_id(cells[0])
