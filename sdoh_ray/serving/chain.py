"""Take a request's texts through the gate and the labeller."""

import asyncio
from collections.abc import Coroutine, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa
import ray
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle

from sdoh_ray.cascade import UNANSWERED, Finding, Tally, findings_by_note, split_notes
from sdoh_ray.errors import UserError
from sdoh_ray.serving.metrics import Metrics
from sdoh_ray.serving.schema import Refusal
from sdoh_ray.serving.stages import Parcel, Reply

# In characters. A request up to SMALL is split here. A larger one is cut into pieces for many replicas.
SMALL = 32_000
LARGEST_PIECE = 250_000
MOST_IN_FLIGHT = 8_000_000

_ATTEMPTS = 3
_BUSY = "The service is busy. Send the request again shortly."
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Link:
    """A deployment, and the most sentences in one call to it. Serve scales on calls, so these track the work."""

    name: str
    handle: DeploymentHandle
    sentences: int


class Chain:
    def __init__(self, gate: Link, labeller: Link, fingerprint: str, metrics: Metrics) -> None:
        self.gate, self.labeller, self.fingerprint, self.metrics = gate, labeller, fingerprint, metrics
        self.splitter = Link(gate.name, gate.handle.options(method_name="split"), 0)
        self.characters = 0

    async def find(self, texts: list[str], note_ids: list[str | None], whole: bool) -> list[list[Finding]]:
        """The findings of each text, or a `Refusal`. Never part of an answer."""
        size = sum(map(len, texts))
        if self.characters + size > MOST_IN_FLIGHT:
            raise Refusal(503, _BUSY)
        self.characters += size
        try:
            width = 4 if size <= SMALL else await asyncio.to_thread(_width)
            turns = asyncio.Semaphore(width), asyncio.Semaphore(width)
            pieces = await _all(
                self._piece(texts[piece], note_ids[piece], whole, size <= SMALL, *turns)
                for piece in _pieces(texts, min(max(size // width, SMALL), LARGEST_PIECE))
            )
        finally:
            self.characters -= size
        results = [findings for piece in pieces for findings in piece]
        for findings in results:
            for finding in findings:
                self.metrics.findings.labels(finding.category).inc()
        return results

    async def _piece(
        self,
        texts: list[str],
        note_ids: list[str | None],
        whole: bool,
        small: bool,
        gate_turns: asyncio.Semaphore,
        labeller_turns: asyncio.Semaphore,
    ) -> list[list[Finding]]:
        if small:
            sentences = split_notes(texts, whole, tally := Tally())
            self.metrics.count(tally)
        else:
            sentences = await self._call(self.splitter, gate_turns, texts, whole)
        passed = await self._through(self.gate, gate_turns, sentences)
        if not len(passed):
            return [[] for _ in texts]
        found = await self._through(self.labeller, labeller_turns, passed)
        try:
            return findings_by_note(found, note_ids)
        except UserError:
            raise Refusal(502, f"For one sentence, {UNANSWERED}. Use a model with constrained=true.") from None

    async def _through(self, link: Link, turns: asyncio.Semaphore, sentences: pa.Table) -> pa.Table:
        tables = await _all(
            self._call(link, turns, Parcel.of(sentences.slice(start, link.sentences)))
            for start in range(0, len(sentences), link.sentences)
        )
        return pa.concat_tables(tables) if tables else sentences

    async def _call(self, link: Link, turns: asyncio.Semaphore, *arguments: object) -> pa.Table:
        async with turns:
            with self.metrics.calls.labels(link.name).time():
                reply = await _ask(link, *arguments)
        if reply.fingerprint != self.fingerprint:  # Serve updates each deployment at its own pace
            raise Refusal(503, "The model is being replaced. Send the request again shortly.")
        self.metrics.count(reply.tally)
        if reply.parcel is None:
            raise Refusal(500, f"The {link.name} failed on a text of this request. Its log says where.")
        return reply.parcel.open()


async def _ask(link: Link, *arguments: object) -> Reply:
    for _ in range(_ATTEMPTS):
        try:
            reply: Reply = await link.handle.remote(*arguments)
        except BackPressureError:
            raise Refusal(503, _BUSY) from None
        except RayActorError:
            continue  # its replica died, and scoring twice is harmless
        except (RayError, RayServeException):
            break
        if not reply.broken:
            return reply
    raise Refusal(503, f"The {link.name} is down. Send the request again when /healthz gives 200.")


def _width() -> int:
    """The calls that one request may have open to a deployment: enough for every core, and no long queue."""
    return min(max(2 * int(ray.cluster_resources().get("CPU", 0)), 4), 128)


def _pieces(texts: list[str], characters: int) -> Iterator[slice]:
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text)
        if size >= characters or end == len(texts):
            yield slice(start, end)
            start, size = end, 0


async def _all(work: Iterable[Coroutine[Any, Any, _Result]]) -> list[_Result]:
    """Their results in order. The first failure cancels the rest."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in work]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
