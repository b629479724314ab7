"""`sdoh serve`: run the application for as long as this process lives."""

import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from sdoh_ray.cascade import Cascade
from sdoh_ray.errors import UserError
from sdoh_ray.ray_cluster import cluster_address, connect
from sdoh_ray.serving.access import check_host, key_digest

NAME = "sdoh"


@contextmanager
def serving(model: Cascade, host: str, port: int, address: str | None = None) -> Iterator[str]:
    """Yields the service's URL. On leaving, it answers the requests in flight and then stops."""
    check_host(host, key_digest())
    if cluster_address(address) in (None, "local"):
        _check_free(host, port)
    model.prepare()
    with connect(address):
        from ray import serve
        from ray._common.network_utils import build_address
        from ray.serve.context import _get_global_client

        from sdoh_ray.batch.placement import ShippedModel
        from sdoh_ray.serving.app import ONE_LOOP, Arguments, application

        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray's handler stops Ray at once
        was_running = _get_global_client(raise_if_no_controller_running=False) is not None
        if NAME in serve.status().applications:
            raise UserError(f"This cluster already serves {NAME!r}. Delete it, or update it with `serve deploy`.")
        try:
            serve.start(
                http_options={"host": host, "port": port},
                logging_config={"enable_access_log": False},
                controller_options={"runtime_env": {"env_vars": ONE_LOOP}},  # which the proxy inherits
            )
            try:
                ingress = serve.run(application(model, ShippedModel(model), Arguments()), name=NAME)
            except (RuntimeError, serve.exceptions.RayServeException) as error:
                cause = str(error).strip().rpartition("\n")[2]
                raise UserError(f"The service did not start: {cause}") from None
            bound = _get_global_client().http_config
            try:
                yield f"http://{build_address(bound.host, bound.port)}"
            finally:  # Serve itself would stop the stages and the proxy under the ingress's requests
                ingress.broadcast("drain").results(return_exceptions=True)
        finally:
            if was_running or serve.status().applications.keys() - {NAME}:
                serve.delete(NAME, _blocking=False)
            else:
                serve.shutdown()


def _check_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise UserError(f"Cannot listen on {host}, port {port}: {reason}. Change --port or --host.") from None
