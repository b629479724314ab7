"""Add to sentences what must not change their tags: race and gender, headings, bullets."""

import random
import re

RACES = ("Asian", "Black", "White", "Hispanic", "Latina", "Native American", "African American", "Caucasian")
WOMEN, MEN = ("woman", "female"), ("man", "male")
LEADS = ("SOCIAL HISTORY: ", "HISTORY OF PRESENT ILLNESS: ", "SHX: ", "Subjective: ", "- ", "• ", "3. ")

_SUBJECT = re.compile(r"(?i)(?:the )?(?:patient|pt\.?|client|she|he)(?=[ '])")
_FEMALE, _MALE = re.compile(r"(?i)\b(?:she|her)\b"), re.compile(r"(?i)\b(?:he|his|him)\b")


def vary(sentence: str, chance: random.Random) -> str:
    nouns = WOMEN if _FEMALE.search(sentence) else MEN if _MALE.search(sentence) else WOMEN + MEN
    person = f"{chance.choice(RACES)} {chance.choice(nouns)}".replace("Latina m", "Latino m")
    subject, draw = _SUBJECT.match(sentence), chance.random()
    if subject and draw < 0.3:
        return person + chance.choice(("", "", " patient")) + sentence[subject.end() :]
    if not sentence[0].isalpha() or ":" in sentence or "?" in sentence:
        return sentence
    if re.match(r"[A-Z][a-z]+(?:ed|es|ing|ly|ks|ts|ds)\b", sentence) and draw < 0.15:
        return f"{person} {sentence[0].lower()}{sentence[1:]}"
    return chance.choice(LEADS) + sentence if draw > 0.92 else sentence
