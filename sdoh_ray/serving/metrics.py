"""Prometheus metrics. Labels come from the model and the routes, never from a request."""

from collections.abc import Iterable
from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest

from sdoh_ray.cascade import Tally

_SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_TALLIED = {
    "sentences": ("sdoh_stage_sentences", "Sentences that reached a stage."),
    "passed": ("sdoh_stage_passed", "Sentences that a gate passed, or that the labeller tagged."),
    "seconds": ("sdoh_stage_busy_seconds", "Time that a stage spent computing."),
}


class Metrics:
    """What one ingress replica has seen."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Histogram(
            "sdoh_request_seconds", "Time to answer.", ["route", "status"], buckets=_SECONDS, registry=registry
        )
        self.calls = Histogram(
            "sdoh_call_seconds",
            "Time for one call to a deployment, its queue included.",
            ["deployment"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.findings = Counter("sdoh_findings", "Findings returned.", ["category"], registry=registry)
        self.tallied = {
            key: Counter(name, meaning, ["stage"], registry=registry) for key, (name, meaning) in _TALLIED.items()
        }
        self.tallied["batches"] = Counter("sdoh_batches", "Batches run.", ["deployment"], registry=registry)

    def count(self, tally: Tally) -> None:
        for name, amount in tally.items():
            stage, _, key = name.partition(".")
            self.tallied[key].labels(stage).inc(amount)

    def snapshot(self, replica: str) -> list[Metric]:
        families = list(self.registry.collect())
        for family in families:
            family.samples = [
                sample._replace(labels={**sample.labels, "replica": replica})
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
        return families


def exposition(snapshots: Iterable[list[Metric]]) -> bytes:
    """The snapshots of all replicas as one page."""
    merged: dict[str, Metric] = {}
    for families in snapshots:
        for family in families:
            if merged.setdefault(family.name, family) is not family:
                merged[family.name].samples += family.samples
    return generate_latest(SimpleNamespace(collect=merged.values))
