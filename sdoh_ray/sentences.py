"""Split notes into sentences, with exact offsets.

sentencex finds the stops in prose. This module adds what it cannot see: which line breaks are hard
wraps and which end an item, and which pieces make sense only together.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import pyarrow as pa
import sentencex

SENTENCES = pa.schema({"note": pa.int64(), "start": pa.int64(), "end": pa.int64(), "sentence": pa.large_string()})

# Lines were wrapped by a machine only if the longest is about as wide as a page.
_WRAP_WIDTHS = range(38, 136)

_BOX = r"(?:\[[ xX✓✔]?\]|\([ xX]\)|[☐☑☒□■])"
_NUMBER = r"\(?(?:\d{1,2}|[a-hA-H])[.)]"
_FIELD = r"[A-Za-z][\w/&'()#-]{0,24}(?: [\w/&'()#-]{1,24}){0,5} ?:(?!\d\d|//)"
_DATE = r"\d{1,4}(?:/\d{1,2}/|-\d{1,2}-|\.\d{1,2}\.)\d{1,4}"

_PARAGRAPH = re.compile(r"[^\r\n]+(?:(?:\r\n|\n|\r)(?![ \t]*[\r\n])[^\r\n]+)*")
_LINE = re.compile(r"[^\r\n]+")
_BULLET = re.compile(rf"[-*•·●▪‣◦>#|+](?!\d|\*\*?\])|\u2013 |{_BOX}|{_DATE} ?[:-]")
_ITEM = re.compile(rf"{_NUMBER}\s|{_DATE}|(?=[A-Z]){_FIELD}|[a-z]+(?: [a-z]+)?:\s")
_UNFINISHED = re.compile(
    r"(?:,|\b(?:an?|and|are|as|at|because|been|but|by|for|from|had|has|have|her|his|in|is|of|on|or|"
    r"that|the|their|to|was|were|which|who|with|Mrs?\.|Ms\.|Dr\.))$"
)
_STOP = re.compile(r"[.!?](?:[\s\"')]|$)")
_FIELD_ON_A_LINE = re.compile(rf"[ \t](?<=[^:\s].)(?:[ \t]+|\| |(?<=\t)|(?<=; ))(?=[A-Z]{_FIELD})")
_NUMBER_ON_A_LINE = re.compile(r"[.:;] +(?=\(?\d{1,2}[.)] +[A-Za-z])")

# sentencex never splits between quotes or brackets, which notes leave open or use for feet and inches,
# nor inside what it takes for a list.
_HIDDEN = str.maketrans(dict.fromkeys("\r\n\t\"'`()[]{}*\u201c\u201d\u2018\u2019•", " "))
_NOT_A_STOP = re.compile(r"\[\*\*[^\]]{0,80}\]|\?(?=\w)|\.(?<=\d\.)(?=\s+[A-Za-z])")
_AFTER_A_NUMBER = re.compile(r"\.(?<=\d\.)\s+(?=[A-Za-z])")
_CLOSERS = re.compile(r"[\"')\]}*\u201d\u2019]*")
_ABBREVIATION = re.compile(
    r"(?i)\b(?:approx|appts?|apt|dept|dtr|dx|esp|etc|excl|fam|hosp|hrs?|hx|incl|lbs?|mos?|pts?|rx|"
    r"sx|tx|wks?|yrs?|[a-z]\.[a-z])\.$"
)

_WORD = re.compile(r"\w")
_ONLY_A_NUMBER = re.compile(rf"(?:[^:]{{1,60}}:\s+(?=\(?1[.)]))?{_NUMBER}")
_STARTS_A_FIELD = re.compile(rf"[-*•#\s]*{_FIELD}")
_ANSWER_MARK = re.compile(r"(?i)(?:a|ans|answer|response|reply|patient|pt)\s?:")
_ANSWER = re.compile(rf"(?i)[-*•>:\s]*(?:{_BOX}\s*)?(?:yes|no|y|n|never|rarely|sometimes|often|always|declined?)\b")
_CHOICE = re.compile(rf"(?i)[-*•\s]*{_BOX}\s*(?:yes|no|never|rarely|sometimes|often|always|declined?)\b")
_TICK_BOX = re.compile(rf"[-*•\s]*{_BOX}")
_ASKS = re.compile(r"(?i)\b(?:you|your|patient|pt|client|any)\b")


def split(text: str) -> list[tuple[int, int]]:
    """The start and end of each sentence. Only white space and bare punctuation lie between them."""
    cuts = {0, len(text), *_line_cuts(text), *_stop_cuts(text)}
    for pattern in (_FIELD_ON_A_LINE, _NUMBER_ON_A_LINE):
        cuts.update(match.end() for match in pattern.finditer(text))

    spans: list[tuple[int, int]] = []
    previous = ""
    for start, end in pairwise(sorted(cuts)):
        piece = text[start:end].lstrip()
        start, piece = end - len(piece), piece.rstrip()
        if not _WORD.search(piece):
            continue
        end = start + len(piece)
        if spans and _belong_together(previous, text[spans[-1][1] : start], piece):
            start = spans.pop()[0]
        spans.append((start, end))
        previous = piece
    return spans


def sentence_table(texts: Sequence[str], whole: bool = False) -> pa.Table:
    """A row per sentence; `note` is its text's index. With `whole`, each text is one sentence already."""
    notes: list[int] = []
    spans: list[tuple[int, int]] = []
    sentences: list[str] = []
    for note, text in enumerate(texts):
        found = [(0, len(text))] if whole and text.strip() else split(text)
        notes += [note] * len(found)
        spans += found
        sentences += [text[start:end] for start, end in found]
    starts, ends = zip(*spans, strict=True) if spans else ((), ())
    return pa.table([notes, list(starts), list(ends), sentences], schema=SENTENCES)


def _line_cuts(text: str) -> Iterator[int]:
    """The line breaks that are not hard wraps."""
    for paragraph in _PARAGRAPH.finditer(text):
        yield paragraph.start()
        found = list(_LINE.finditer(text, *paragraph.span()))
        if len(found) == 1:
            continue
        lines = [line[0].strip() for line in found]
        width = max(map(len, lines))
        prose = _STOP.search(lines[-1]) is not None
        for i in range(1, len(lines)):
            if not _is_wrap(lines[i - 1], lines[i], width, prose):
                yield found[i].start()


def _is_wrap(above: str, below: str, width: int, prose: bool) -> bool:
    if _BULLET.match(below):
        return False
    if _ITEM.match(below):  # unless it only looks like one: "aged 9 and / 13. He ..."
        return not below[0].isupper() and _UNFINISHED.search(above[-9:]) is not None
    # The next word would not have fitted on the line above, give or take proportional type.
    full = width in _WRAP_WIDTHS and len(above) + len(below.partition(" ")[0]) >= 0.75 * width
    has_stop = _STOP.search(below) is not None
    if full and (has_stop or prose):
        return True
    if _UNFINISHED.search(above[-9:]):
        return full or not below[:1].isupper()
    return below[:1].islower() and (has_stop or (full and above[:1].isupper()))


def _stop_cuts(text: str) -> Iterator[int]:
    plain = _NOT_A_STOP.sub(lambda match: "X" * len(match[0]), text).translate(_HIDDEN)
    for sentence in sentencex.get_sentence_boundaries("en", plain):
        stop = sentence["start_index"] + len(sentence["text"].rstrip())
        yield _CLOSERS.match(text, stop).end()  # type: ignore[union-attr]
    yield from (match.end() for match in _AFTER_A_NUMBER.finditer(text))


def _belong_together(first: str, gap: str, second: str) -> bool:
    """Whether two neighbouring pieces are one sentence: a question and its answer, a field and its value."""
    if first[-1] in ".)" and len(first) < 70 and _ONLY_A_NUMBER.fullmatch(first):
        return "\n" not in gap
    if first.endswith(("Mr.", "Mrs.", "Ms.", "Dr.")):
        return gap.count("\n") < 2
    if first[-1] == ".":
        return not second[0].isupper() and "\n" not in gap and _ABBREVIATION.search(first[-9:]) is not None
    if second[-1] in "?:":
        return False
    if _CHOICE.match(second):
        return True
    if _TICK_BOX.match(second):
        return False
    if first[-1] == "?" and _ANSWER_MARK.match(second):
        return True
    if _STARTS_A_FIELD.match(second):
        return False
    if first[-1] == "?":
        return _ANSWER.match(second) is not None or (
            gap.count("\n") < 2 and (len(second) < 30 or _ASKS.search(first) is not None)
        )
    return first[-1] == ":" and (gap.count("\n") < 2 or len(second) < 30)
