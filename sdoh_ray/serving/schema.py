"""What the HTTP API takes and gives, and its limits."""

from typing import Annotated

from pydantic import BaseModel, Field

from sdoh_ray.cascade import Finding
from sdoh_ray.data.notes import MAX_NOTE_CHARACTERS

MAX_BODY_BYTES = 4 * 2**20
MAX_NOTES = 1000
MAX_SENTENCES = 10_000
MAX_SENTENCE_CHARACTERS = 10_000
MAX_ID_CHARACTERS = 256


class Refusal(Exception):
    """Why a request gets no answer. It never quotes a note."""

    def __init__(self, status: int, detail: str) -> None:
        self.status, self.detail = status, detail


class Note(BaseModel):
    note_id: str | None = Field(None, max_length=MAX_ID_CHARACTERS, coerce_numbers_to_str=True)
    text: str = Field(max_length=MAX_NOTE_CHARACTERS, examples=["Knee pain is better. She has no car."])


class Notes(BaseModel):
    notes: list[Note] = Field(max_length=MAX_NOTES, fail_fast=True)


class Sentences(BaseModel):
    sentences: list[Annotated[str, Field(max_length=MAX_SENTENCE_CHARACTERS)]] = Field(
        max_length=MAX_SENTENCES, fail_fast=True, examples=[["Pt has no car."]]
    )


class SentenceResult(BaseModel):
    findings: list[Finding]


class NoteResult(SentenceResult):
    note_id: str | None


class Answer(BaseModel):
    model: str = Field(description="The model's fingerprint.")


class Scored(Answer):
    results: list[NoteResult]


class Classified(Answer):
    results: list[SentenceResult]


class Health(Answer):
    stages: dict[str, str] = Field(description="Each is `ready`, `asleep`, `starting` or `down`.")


class Problem(Answer):
    detail: str
