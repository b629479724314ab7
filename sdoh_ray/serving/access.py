"""Who can reach the service: the API key, and the ports that Serve opens."""

import hashlib
import hmac
import ipaddress
import os

from sdoh_ray.errors import UserError

KEY_VARIABLE = "SDOH_API_KEY"
_SHORTEST_KEY = 16


def key_digest() -> bytes | None:
    """The hash of the key in this process's environment. Ray stores and ships only the hash."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if key and not (len(key) >= _SHORTEST_KEY and key.isascii() and key.isprintable()):
        raise UserError(
            f"{KEY_VARIABLE} must have at least {_SHORTEST_KEY} characters, all ASCII. "
            "Make one with: openssl rand -hex 24"
        )
    return hashlib.sha256(key.encode()).digest() if key else None


def is_authorized(header: str, digest: bytes) -> bool:
    scheme, _, key = header.partition(" ")
    given = hashlib.sha256(key.strip().encode()).digest()
    return scheme.lower() == "bearer" and hmac.compare_digest(given, digest)


def check_host(host: str | None, digest: bytes | None) -> None:
    if digest is None and not _is_loopback(host):
        raise UserError(
            f"Other machines can reach {host}, so the service needs an API key. "
            f"Set {KEY_VARIABLE} to a long random string, or bind 127.0.0.1."
        )


def check_proxy(digest: bytes | None) -> None:
    """Judge by the running proxy, which keeps its first address whatever a later config asks for."""
    from ray.serve.context import _get_global_client

    if client := _get_global_client(raise_if_no_controller_running=False):
        check_host(client.http_config.host, digest)


def confine_replica_port() -> None:
    """Bind this replica's gRPC port like Ray's other ports: on the node's address, and so on a laptop on loopback.

    Serve binds it on every interface once the constructor returns, and has no setting for it.
    """
    import ray
    from ray._common.network_utils import build_address
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    address = build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False
