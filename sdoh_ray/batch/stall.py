"""Notice a Dataset that a lost node has stalled.

Ray redoes a lost node's work on the same actors, restarted. If no node has room for them, it may wait for ever.
"""

import threading
import time
from collections.abc import Generator, Iterator
from queue import Empty, Queue
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.data import Dataset

STALL_SECONDS = 30
STALL_WAITS = 3  # times the longest wait for a batch so far, which is long behind an LLM


class StalledError(Exception):
    """The Dataset has been stopped. A new one, sized for the nodes that are left, can do the rest."""


def watched(dataset: "Dataset", batches: Iterator[Any]) -> Generator[Any]:
    """The Dataset's batches, until a node has been lost and they have stopped coming."""
    lost_before = _lost_nodes()
    arrivals: Queue = Queue(maxsize=1)

    def pump() -> None:
        try:
            for batch in batches:
                arrivals.put(batch)
            arrivals.put(None)
        except BaseException as error:
            arrivals.put(error)

    threading.Thread(target=pump, daemon=True).start()
    longest, asked_at = 0.0, None
    try:
        while True:
            try:
                arrival = arrivals.get(timeout=max(STALL_SECONDS, STALL_WAITS * longest))
            except Empty:  # a Dataset has an executor from its first batch on; till then models may be loading
                if dataset._current_executor and _lost_nodes() - lost_before:
                    raise StalledError from None
                continue
            if isinstance(arrival, BaseException):
                raise arrival
            if arrival is None:
                return
            longest = max(longest, time.monotonic() - asked_at) if asked_at else 0.0
            yield arrival
            asked_at = time.monotonic()
    finally:
        if dataset._current_executor:
            dataset._current_executor.shutdown(force=True)


def _lost_nodes() -> set[str]:
    import ray
    from ray.core.generated.common_pb2 import NodeDeathInfo

    dead = [node for node in ray.nodes() if not node["Alive"]]
    return {node["NodeID"] for node in dead if node["DeathReason"] != NodeDeathInfo.AUTOSCALER_DRAIN_IDLE}
