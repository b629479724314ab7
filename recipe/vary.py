"""Change what must not hide or add a tag: race and gender, layout, terseness, and neighbouring clauses."""

import re
from collections.abc import Sequence
from random import Random

RACES = ("Asian", "Black", "White", "Hispanic", "Latinx", "Native American", "African American", "Caucasian")
RACES += ("Pacific Islander", "Asian American", "American Indian", "Middle Eastern")
WOMEN, MEN = ("woman", "female"), ("man", "male")
LEADS = ("SOCIAL HISTORY: ", "HISTORY OF PRESENT ILLNESS: ", "SHX: ", "Subjective: ", "- ", "• ", "3. ")

_PATIENT = re.compile(r"(?i)^(?:s?he)(?= )|\b(?:(?:the|this) )?(?:patient|pt|client|individual)\b")
_PERSON = re.compile(r"(?i)\b(?:widow(?:er)?|(?:wo)?man|(?:fe)?male|lady|gentleman|veteran|student|divorcee)\b")
_OWNER = re.compile(r"(?:His|Her|Their)\b")
_FEMALE, _MALE = re.compile(r"(?i)\b(?:she|her)\b"), re.compile(r"(?i)\b(?:he|his|him)\b")
_FILLER = re.compile(r"\b(?:an?|the|to|of|is|are|that|been|in|for) ")


def vary(sentence: str, tags: str, clauses: Sequence[tuple[str, str]], chance: Random) -> tuple[str, str]:
    """The sentence and its tags. One of `clauses` may be joined on, and then adds its own tags."""
    clause, more = chance.choice(clauses) if clauses else ("", "")
    if clause and chance.random() < 0.12 and is_clause(sentence) and _categories(tags).isdisjoint(_categories(more)):
        first, second = chance.sample([sentence, clause], 2)
        sentence = first.rstrip(".") + chance.choice(("; ", ", ", ", and ", " and ")) + second
        tags = ",".join(filter(None, (tags, more)))
    if chance.random() < 0.33:
        sentence = with_descriptor(sentence, chance)
    return _restyled(sentence, chance), tags


def is_clause(sentence: str) -> bool:
    return len(sentence) < 100 and _is_prose(sentence)


def _is_prose(sentence: str) -> bool:
    return sentence[0].isalpha() and ":" not in sentence and "?" not in sentence


def _categories(tags: str) -> set[str]:
    return {tag.partition("_")[0] for tag in tags.split(",") if tag}


def _restyled(sentence: str, chance: Random) -> str:
    if not _is_prose(sentence):
        return sentence
    draw = chance.random()
    if draw < 0.07:
        return chance.choice(LEADS) + sentence
    if draw < 0.15:
        return _FILLER.sub(lambda word: word[0] if chance.random() < 0.4 else "", sentence)
    return sentence.rstrip(".") + "." * (not sentence.endswith(".")) if draw < 0.4 else sentence


def with_descriptor(sentence: str, chance: Random) -> str:
    race = chance.choice(RACES)
    nouns = WOMEN if _FEMALE.search(sentence) else MEN if _MALE.search(sentence) else WOMEN + MEN
    person = f"{race} {chance.choice(nouns)}"
    if noun := _PERSON.search(sentence):
        return f"{sentence[: noun.start()]}{race} {sentence[noun.start() :]}"
    if _PATIENT.search(sentence):
        named = chance.choice(("", "", "the ")) + person + chance.choice(("", "", " patient", " pt"))
        return _PATIENT.sub(named, sentence, count=1)
    if owner := _OWNER.match(sentence):
        return f"{person}'s{sentence[owner.end() :]}"
    if not sentence[0].isalpha():
        return sentence
    if re.match(r"(?i)(?:[a-z]+(?:ed|ing|ly|s)|unable|cannot)\b", sentence):
        return f"{person} {sentence}"
    return chance.choice((f"{person}, {sentence}", f"{sentence.rstrip('.')} for {person}", f"{race} {sentence}"))
