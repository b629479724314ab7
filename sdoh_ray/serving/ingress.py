"""The ingress deployment: the HTTP API in front of the chain, and the state of the whole application."""

import asyncio

from fastapi import FastAPI
from prometheus_client import Metric
from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import DeploymentStatusOverview

from sdoh_ray.serving.access import check_proxy, confine_replica_port
from sdoh_ray.serving.api import Service, make_api
from sdoh_ray.serving.chain import Chain, Link
from sdoh_ray.serving.metrics import Metrics, exposition

_LABELLER_CALL = 256  # sentences


@serve.ingress()
class Ingress:
    def __init__(
        self,
        gate: DeploymentHandle,
        labeller: DeploymentHandle,
        gate_call: int,
        fingerprint: str,
        key_digest: bytes | None,
        timeout_s: float,
    ) -> None:
        check_proxy(key_digest)
        confine_replica_port()
        self.context = serve.get_replica_context()
        self.metrics = Metrics()
        chain = Chain(
            Link("gate", gate, gate_call), Link("labeller", labeller, _LABELLER_CALL), fingerprint, self.metrics
        )
        self.service = Service(chain, key_digest, timeout_s, self._stages, self._exposition)
        self.peers = serve.get_deployment_handle(self.context.deployment, _check_exists=False)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return make_api(self.service)

    async def drain(self) -> None:
        """Refuse new requests, and return when those in flight are answered."""
        self.service.stopping = True
        while self.service.in_flight:
            await asyncio.sleep(0.05)

    async def snapshot(self) -> list[Metric]:
        return self.metrics.snapshot(self.context.replica_id.unique_id)

    async def _exposition(self) -> bytes:
        """A scrape reaches any one replica, which asks them all."""
        snapshots = await self.peers.broadcast("snapshot").results_async(return_exceptions=True)
        return exposition(snapshot for snapshot in snapshots if isinstance(snapshot, list))

    async def _stages(self) -> dict[str, str]:
        """From Serve's own health checks. A trial request would keep the labeller from scaling to zero."""
        status = await asyncio.to_thread(serve.status)
        deployments = status.applications[self.context.app_name].deployments
        return {name.lower(): _state(deployment) for name, deployment in deployments.items()}


def _state(deployment: DeploymentStatusOverview) -> str:
    if deployment.replica_states.get("RUNNING"):
        return "ready"
    if deployment.status in ("UNHEALTHY", "DEPLOY_FAILED"):
        return "down"
    waiting = any(count for state, count in deployment.replica_states.items() if state != "STOPPING")
    return "asleep" if deployment.status in ("HEALTHY", "DOWNSCALING") and not waiting else "starting"
