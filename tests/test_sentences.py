import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdoh_ray.sentences import sentence_table, split

LAYOUTS = [json.loads(line) for line in (Path(__file__).parent / "layouts.jsonl").read_text().splitlines()]


def pieces(text):
    return [text[start:end] for start, end in split(text)]


@pytest.mark.parametrize("case", LAYOUTS, ids=lambda case: case["kind"])
def test_each_finding_of_a_layout_lies_in_one_sentence(case):
    sentences = pieces(case["text"])
    assert bool(sentences) == bool(case["text"].strip())
    for finding in case["findings"]:
        [sentence] = [sentence for sentence in sentences if finding["covers"] in sentence]
        assert not finding["not"] or finding["not"] not in sentence


@pytest.mark.parametrize(
    "sentences, separator",
    [
        (["pt resting.", "wife visited.", "will call in am."], " "),
        (["Pain is 3.", "She is a widow."], " "),
        (["Ms. A is married.", "Seen by Dr. B.", "She works."], " "),
        (["Moved approx. 5 yrs. ago.", "Lives alone."], " "),
        (['He said "I am sad."', "He is 5' 6\" tall.", "She's here.", 'A 2" cut.'], " "),
        (["Plan: 1. Rest.", "2. Fluids."], " "),
        (["Marital status: Divorced", "Occupation: welder", "Tobacco:  never"], "    "),
        (["Occupation:\nwelder", "Tobacco:\nnever"], "\n"),
        (["Q: Are you homeless?\nA: No", "Q: Do you work?\nA: Yes"], "\n"),
        (["Do you have a car?\n[ ] Yes\n[X] No", "Do you smoke?\n[X] Yes\n[ ] No"], "\r\n"),
        (["Do you have a car?", "Are you in work?"], "\n"),
        (["What is your housing today?\nI sleep in my van", "Any allergies? None known"], "\n"),
        (["Her children are aged 9 and\n13.", "She works."], " "),
        (["no fever, no sob, no chest pain or haemoptysis", "lives with wife and two kids", "works as teacher"], "\n"),
        (["Chest pain for three days, worse on exertion and at night", "Lives alone", "No cough"], "\n"),
        (["He was brought to the emergency department at Saint\nMary's by his wife.", "He is well."], " "),
        (["Imp: ?UTI", "Plan: fluids"], "\n"),
    ],
)
def test_boundaries(sentences, separator):
    assert pieces(separator.join(sentences)) == sentences


CLINICAL = st.lists(st.sampled_from([*"aB1.?:\n\r\t -*[]()'\"é🙂\0\u2028", "Dr. ", "[X] ", "Yes", "1) ", "[**N**]"]))


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.text() | CLINICAL.map("".join))
def test_sentences_are_exact_ordered_and_lose_no_word(text):
    rest, position = "", 0
    for row in sentence_table([text]).to_pylist():
        assert position <= row["start"] < row["end"]
        assert text[row["start"] : row["end"]] == row["sentence"] == row["sentence"].strip()
        rest, position = rest + text[position : row["start"]], row["end"]
    assert not any(character.isalnum() for character in rest + text[position:])
