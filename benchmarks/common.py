"""What the benchmarks share."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet as pq

from sdoh_ray.sentences import sentence_table

ROOT = Path(__file__).parent.parent
SDOH = [sys.executable, "-m", "sdoh_ray"]
CORES = int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)))


def sdoh(*arguments: object) -> float:
    """Run a command, and return its seconds."""
    return seconds(lambda: subprocess.run([*SDOH, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL))


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def note_texts(notes: Path) -> list[str]:
    """Each distinct note once: copies do not count as work."""
    return list(dict.fromkeys(pq.read_table(notes)["text"].to_pylist()))


def note_sentences(notes: Path) -> list[str]:
    return [" ".join(sentence.split()) for sentence in sentence_table(note_texts(notes))["sentence"].to_pylist()]


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:,.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def served(model: str) -> Iterator[str]:
    port = free_port()
    command = [*SDOH, "serve", "--model", model, "--port", str(port), "--address", "local"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"SDOH_API_KEY": ""}) as server:
        try:
            if not server.stdout.readline():
                sys.exit("sdoh serve did not start.")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()
