"""Find social determinants of health in clinical notes."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from sdoh_ray.errors import UserError

if TYPE_CHECKING:
    from sdoh_ray.batch.dataset import score_dataset
    from sdoh_ray.cascade import Cascade, Finding
    from sdoh_ray.loading import load
    from sdoh_ray.ray_cluster import connect

__all__ = ["Cascade", "Finding", "UserError", "connect", "load", "score_dataset"]

# The libraries read these when they are imported, and report usage to their makers otherwise.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    VLLM_NO_USAGE_STATS="1",
)

_HOMES = {
    "Cascade": "cascade",
    "Finding": "cascade",
    "connect": "ray_cluster",
    "load": "loading",
    "score_dataset": "batch.dataset",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `sdoh --help` does not wait for Arrow or Ray."""
    if name not in _HOMES:
        raise AttributeError(f"module 'sdoh_ray' has no attribute {name!r}")
    return getattr(import_module(f"sdoh_ray.{_HOMES[name]}"), name)
