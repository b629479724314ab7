"""Load `sdoh serve` on loopback, beside a plain Serve chain, an empty deployment and `sdoh score`.

python benchmarks/serving.py NOTES [--model M] [--seconds 15]
"""

import argparse
import asyncio
import json
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import cycle
from pathlib import Path

import aiohttp
import numpy as np
import psutil
import pyarrow as pa
from common import SDOH, free_port, served

from sdoh_ray import load
from sdoh_ray.cascade import Tally, findings_by_note
from sdoh_ray.cli import display
from sdoh_ray.data.files import find_sources
from sdoh_ray.data.notes import Reading, read_notes
from sdoh_ray.models.hub import Pretrained
from sdoh_ray.ray_cluster import connect
from sdoh_ray.sentences import sentence_table

LARGE_NOTES = 500


@dataclass
class Result:
    notes: float  # per second
    characters: float
    p50: float  # milliseconds
    p99: float
    requests: int


def measure(url: str, batches: list[list[str]], clients: int, seconds: float) -> Result:
    """Each client sends its next request when the last is answered. Any refusal stops the benchmark."""
    key = "notes" if url.endswith("score") else "sentences"
    bodies = cycle(
        [
            (texts, json.dumps({key: [{"text": t} for t in texts] if key == "notes" else texts}).encode())
            for texts in batches
        ]
    )
    latencies: list[float] = []

    async def client(session: aiohttp.ClientSession) -> np.ndarray:
        """Its own rates, so that waiting for another client's last answer does not count."""
        done, started = np.zeros(2), time.perf_counter()
        while (sent := time.perf_counter()) < started + seconds:
            texts, body = next(bodies)
            async with session.post(url, data=body, headers={"Content-Type": "application/json"}) as response:
                await response.read()
            latencies.append(1000 * (time.perf_counter() - sent))
            done += len(texts), sum(map(len, texts))
        return done / (sent - started)

    async def run() -> np.ndarray:
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            return np.sum(await asyncio.gather(*(client(session) for _ in range(clients))), axis=0)

    rates = asyncio.run(run())
    return Result(*rates, *np.percentile(latencies, [50, 99]), len(latencies))


@contextmanager
def plain(model: str, roberta: Path) -> Iterator[str]:
    """Serve as it comes: Transformers, fp32, a request at a time, and a gate replica per core.

    RoBERTa's head is untrained, so the gate does its work and then passes what the model's own gates pass.
    Both chains thus give the same labeller the same sentences.
    """
    with connect("local"):
        import ray
        from ray import serve

        @serve.deployment(ray_actor_options={"num_cpus": 0})
        def empty() -> str:
            return ""

        @serve.deployment(num_replicas=int(ray.cluster_resources()["CPU"]), max_ongoing_requests=1)
        class Gate:
            def __init__(self) -> None:
                from transformers import AutoModelForSequenceClassification, AutoTokenizer

                self.tokenizer = AutoTokenizer.from_pretrained(roberta)
                self.network = AutoModelForSequenceClassification.from_pretrained(roberta).requires_grad_(False)
                self.model = load(model)

            def __call__(self, text: str) -> pa.Table:
                sentences = sentence_table([text])
                texts = sentences["sentence"].to_pylist()
                for start in range(0, len(texts), 8):  # on a CPU, small batches waste less on padding
                    some = texts[start : start + 8]
                    self.network(**self.tokenizer(some, padding=True, truncation=True, return_tensors="pt"))
                return sentences.filter(self.model.margins(sentences["sentence"], Tally()) >= 0)

        @serve.deployment(max_ongoing_requests=1, ray_actor_options={"num_cpus": 0})
        class Labeller:
            def __init__(self) -> None:
                self.model = load(model, precise=True)
                self.model.warm_up(gates=False)

            def __call__(self, sentences: pa.Table) -> list[dict]:
                return list(map(asdict, findings_by_note(self.model.label(sentences, Tally())[0], [None])[0]))

        @serve.deployment(max_ongoing_requests=1000, ray_actor_options={"num_cpus": 0})
        class Ingress:
            def __init__(self, gate, labeller) -> None:
                self.gate, self.labeller = gate, labeller

            async def __call__(self, request) -> list[dict]:
                passed = await self.gate.remote((await request.json())["notes"][0]["text"])
                return await self.labeller.remote(passed) if len(passed) else []

        port = free_port()
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(empty.bind(), name="empty", route_prefix="/empty")
        serve.run(Ingress.bind(Gate.bind(), Labeller.bind()), name="plain", route_prefix="/v1")
        yield f"http://127.0.0.1:{port}"


def batch_seconds(notes: str, model: str, *options: str) -> float:
    """The time that `sdoh score` spends scoring, without its start."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*SDOH, "score", notes, "-o", folder, "--model", model, *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(folder, "run.json").read_bytes())["seconds"]["scoring"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notes", help="a file of notes, as for `sdoh score`")
    parser.add_argument("--model", default="starter")
    parser.add_argument("--seconds", type=float, default=15, help="the length of a run under load")
    options = parser.parse_args()
    seconds, cores = options.seconds, len(psutil.Process().cpu_affinity())

    texts = [t for block in read_notes(find_sources([options.notes]), Reading()) for t in block["text"].to_pylist()]
    large = [texts[start : start + LARGE_NOTES] for start in range(0, len(texts), LARGE_NOTES)]
    notes = [[text] for text in random.Random(0).sample(texts, len(texts))]
    sentences = [[s] for s in sentence_table([text for (text,) in notes[:200]])["sentence"].to_pylist()]
    roberta = Pretrained.pin("FacebookAI/roberta-base").fetch()
    results: dict[tuple[str, str, int], Result] = {}

    def run(name: str, url: str, unit: str, batches: list[list[str]], clients: int, seconds: float) -> Result:
        display.note(f"{name}: {unit}, {clients} at once")
        results[name, unit, clients] = measure(url, batches, clients, seconds)
        return results[name, unit, clients]

    with served(options.model) as url:
        score = f"{url}/v1/score"
        measure(score, notes, cores, seconds / 10)  # to warm up
        run("sdoh", f"{url}/v1/classify", "sentence", sentences, 1, seconds / 3)
        run("sdoh", score, "note", notes, 1, seconds / 2)
        measure(score, notes, 8 * cores, seconds)  # to scale up
        loaded = run("sdoh", score, "note", notes, 8 * cores, seconds)
        bulk = run("sdoh", score, f"{LARGE_NOTES} notes", large, 1, seconds)
    with plain(options.model, roberta) as url:
        measure(f"{url}/empty", sentences, 1, seconds / 10)
        run("empty", f"{url}/empty", "sentence", sentences, 1, seconds / 5)
        run("empty", f"{url}/empty", "note", notes, 1, seconds / 5)
        measure(f"{url}/v1/score", sentences, 2 * cores, seconds / 10)
        baseline = run("plain", f"{url}/v1/score", "note", notes, 2 * cores, 2 * seconds)
    fastest = min(batch_seconds(options.notes, options.model, *more) for more in ((), ("--address", "local")))
    batch_rate = sum(map(len, texts)) / fastest

    display.table(
        ("service", "request", "clients", "requests", "texts/s", "chars/s", "p50 ms", "p99 ms"),
        [
            (*key, r.requests, f"{r.notes:.1f}", f"{r.characters:,.0f}", f"{r.p50:.1f}", f"{r.p99:.1f}")
            for key, r in results.items()
        ],
    )
    display.say(
        f"{cores} cores, shared with the clients. Ratios are of characters per second.\n"
        f"Whole notes: {loaded.characters / baseline.characters:.0f} times the plain chain (target 50), "
        f"with a p99 of {loaded.p99:,.0f} ms against {baseline.p99:,.0f} ms.\n"
        f"Large requests: {bulk.characters / batch_rate:.0%} of sdoh score's {batch_rate:,.0f} (target 60%)."
    )


if __name__ == "__main__":
    main()
