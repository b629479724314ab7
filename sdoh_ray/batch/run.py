"""`sdoh score`: files of notes in, an output folder out, doing only what earlier runs left."""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
from upath import UPath

from sdoh_ray.batch import audit, steps
from sdoh_ray.batch.output import FORMAT_VERSION, Output, check_version, read_summary
from sdoh_ray.batch.stall import StalledError
from sdoh_ray.cascade import Cascade, Tally
from sdoh_ray.data.files import Source, find_sources
from sdoh_ray.data.notes import BLOCK_CHARACTERS, Reading, check_columns, read_notes
from sdoh_ray.errors import UserError
from sdoh_ray.ray_cluster import Capacity, check_visible, cluster_address, connect
from sdoh_ray.storage import locate

COMMIT_SECONDS = 2
SMALL_CHARACTERS = 12_000_000  # up to here, this process is done before Ray would have paid for its start


def score(
    inputs: Sequence[str],
    output: str,
    model: Cascade,
    reading: Reading,
    keep_text: bool = True,
    address: str | None = None,
    actors: int | None = None,
    on_block: Callable[[Tally], None] = lambda tally: None,
) -> dict[str, Any]:
    """Score the notes that `output` lacks, and return its `run.json`."""
    started = time.perf_counter()
    folder = locate(output)
    sources = [source for source in find_sources(inputs) if not source.uri.startswith(f"{folder}/")]
    if not sources:
        raise UserError(f"The input lies inside the output folder {output}. Give -o another folder.")
    is_joined = cluster_address(address) not in (None, "local")
    if is_joined:  # a worker's warnings are not shown
        _inspect([source for source in sources if not source.size], reading)

    with connect(address) if is_joined else nullcontext(), ExitStack() as stack:
        plan = {
            "format_version": FORMAT_VERSION,
            "model": model.fingerprint,
            "options": asdict(reading) | {"keep_text": keep_text},
            "sources": (_inspect_on_workers if is_joined else _inspect)(sources, reading),
        }
        out = stack.enter_context(Output.open(folder))
        if out.plan:
            _check_continues(out.plan, plan, folder)
            if out.is_finished and out.plan == plan:
                return read_summary(folder)
        model.prepare()
        seconds = None
        while not seconds:
            finished, done = out.progress()
            sources = [source for source in sources if source.uri not in finished]
            with suppress(StalledError), _scored_blocks(sources, model, reading, done, address, actors) as blocks:
                out.begin(plan)
                working_from = _write(blocks, out, keep_text, on_block) or time.perf_counter()
                seconds = {"startup": working_from - started, "scoring": time.perf_counter() - working_from}
            actors = None  # after a stall, the cluster may not hold as many
        summary = _summary(out.tally, model, seconds, keep_text)
        out.finish(summary)
        return summary


@contextmanager
def _scored_blocks(
    sources: list[Source],
    model: Cascade,
    reading: Reading,
    done: Mapping[str, np.ndarray],
    address: str | None,
    actors: int | None,
) -> Iterator[Iterator[pa.Table]]:
    """The same steps on the same blocks, in this process or on Ray Data."""
    characters = sum(s.size * (3 if s.format == "parquet" or s.uri.endswith(".gz") else 1) for s in sources)
    block = BLOCK_CHARACTERS if "screen" in model.gates else BLOCK_CHARACTERS // 20
    if not sources or (characters <= SMALL_CHARACTERS and not cluster_address(address) and not actors):
        yield map(steps.Scorer(lambda: model, reading.sentences), read_notes(sources, reading, block, done))
        return
    with connect(address):
        from sdoh_ray.batch.dataset import NoteFiles, score_files

        # A small run needs small blocks, or most actors would idle while the last few finish.
        share = characters // (8 * (actors or max(1, int(Capacity.of_cluster().now("CPU")))))
        files = NoteFiles(sources, reading, min(block, max(share, block // 8)), done)
        with closing(score_files(files, model, actors)) as blocks:  # stop Ray Data before Ray itself
            yield blocks


def _write(blocks: Iterator[pa.Table], out: Output, keep_text: bool, on_block: Callable[[Tally], None]) -> float | None:
    """Commit blocks every few seconds. Returns when work on the first one began."""
    pending: list[pa.Table] = []
    running, working_from, committed_at = out.tally, None, time.perf_counter()
    for block in blocks:
        pending.append(block)
        tally, now = steps.total(block), time.perf_counter()
        working_from = working_from or now - sum(v for name, v in tally.items() if name.endswith(".seconds"))
        running.add({**tally, "notes": len(block)})
        if now - committed_at >= COMMIT_SECONDS:
            out.commit(pa.concat_tables(pending), keep_text)
            pending, committed_at = [], now
        on_block(running)
    out.commit(pa.concat_tables(pending) if pending else steps.SCORED.empty_table(), keep_text)
    return working_from


def _check_continues(earlier: dict[str, Any], plan: dict[str, Any], folder: UPath) -> None:
    check_version(earlier, folder)
    changes = [
        f"{uri} has {'changed' if uri in plan['sources'] else 'left the input'} since it was scored"
        for uri, digest in earlier["sources"].items()
        if plan["sources"].get(uri) != digest
    ]
    changes += [f"it was scored with {k}={v}" for k, v in earlier["options"].items() if plan["options"][k] != v]
    if earlier["model"] != plan["model"]:
        changes.append(f"it was scored with another model ({earlier['model']})")
    if changes:
        raise UserError(f"Cannot add to {folder}: {changes[-1]}. Give -o a new folder.")


def _inspect(sources: Sequence[Source], reading: Reading) -> dict[str, str]:
    """Check the files' columns, and return their digests."""

    def inspect(source: Source) -> str:
        check_columns(source, reading)
        return _digest(source)

    with ThreadPoolExecutor(8) as threads:  # they would only slow down small files on a disk
        is_slow = any("://" in source.uri or source.size > 2**20 for source in sources)
        digests = threads.map(inspect, sources) if is_slow else map(inspect, sources)
        return dict(zip((source.uri for source in sources), digests, strict=True))


def _inspect_on_workers(sources: Sequence[Source], reading: Reading) -> dict[str, str]:
    """Inspecting reads much of each file, and that must not pass through the driver."""
    import ray

    for source in {source.uri.rpartition("/")[0]: source for source in sources[:: 1 + len(sources) // 8]}.values():
        check_visible(source.uri, "the input")
    inspect = ray.remote(num_cpus=0.25, scheduling_strategy="SPREAD")(_inspect)
    nodes = max(1, sum("CPU" in node for node in Capacity.of_cluster().nodes))
    parts = ray.get([inspect.remote(sources[first::nodes], reading) for first in range(nodes)])
    return dict(sorted(item for part in parts for item in part.items()))


def _digest(source: Source) -> str:
    if "://" in source.uri:
        path = UPath(source.uri)
        info = path.fs.info(path.path)
        return str(
            next((info[key] for key in ("ETag", "etag", "md5Hash") if key in info), None) or path.fs.ukey(path.path)
        )
    with open(source.uri, "rb") as file:  # noqa: PTH123
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _summary(tally: Tally, model: Cascade, seconds: dict[str, float], keep_text: bool) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "model_fingerprint": model.fingerprint,
        "notes_read": int(tally["notes"] + tally["rejected"]),
        "notes_scored": int(tally["notes"]),
        "notes_rejected": int(tally["rejected"]),
        "sentences": int(tally["sentences"]),
        "findings": int(tally["findings"]),
        "categories": {name: int(tally[f"category.{name}"]) for name in model.labeller.labels.categories},
        "thresholds": dict(zip(model.labeller.labels.categories, model.labeller.thresholds, strict=True)),
        "stages": tally.stages("split", *model.gates, "labeller"),
        "audit": audit.estimate(tally, model.budget) if model.gates else None,
        "seconds": {name: round(value, 3) for name, value in seconds.items()},
        "has_text": keep_text,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
    }
