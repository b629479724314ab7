"""The nodes that a cluster's autoscaler may start. Ray tells a driver only of those that are up."""

import os
from pathlib import Path
from typing import Any

import yaml

_LAUNCHER_CONFIG = "~/ray_bootstrap_config.yaml"  # where `ray up` puts it
_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_MOST_NODES = 10_000  # KubeRay's default limit is two billion


def possible_nodes() -> list[dict[str, float]]:
    """Run on the head: each node's resources when the cluster is at its largest. Empty if it has a fixed size."""
    config = _kuberay_config() or _launcher_config()
    return [
        group["resources"]
        for name, group in config.get("available_node_types", {}).items()
        if group.get("resources")
        for _ in range((name == config.get("head_node_type")) + _most_workers(group, config))
    ]


def _most_workers(group: dict[str, Any], config: dict[str, Any]) -> int:
    limit = config.get("max_workers", _MOST_NODES)
    return min(group.get("max_workers", limit), limit, _MOST_NODES)


def _launcher_config() -> dict[str, Any]:
    path = Path(_LAUNCHER_CONFIG).expanduser()
    return (path.exists() and yaml.safe_load(path.read_bytes())) or {}


def _kuberay_config() -> dict[str, Any]:
    """As the autoscaler in the same pod reads it."""
    if not (_NAMESPACE.exists() and (name := os.environ.get("RAY_CLUSTER_NAME"))):
        return {}
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
    from ray.autoscaler._private.kuberay.node_provider import KubernetesHttpApiClient

    try:
        cluster = KubernetesHttpApiClient(_NAMESPACE.read_text().strip()).get(f"rayclusters/{name}")
    except OSError:  # only the head of an autoscaling cluster may read it
        return {}
    return _derive_autoscaling_config_from_ray_cr(cluster) if cluster["spec"].get("enableInTreeAutoscaling") else {}
