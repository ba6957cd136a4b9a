"""Joining a Ray cluster, or starting a local Ray that talks to this machine alone."""

import contextlib
import os
import socket
from collections.abc import Iterator
from unittest.mock import patch

import ray
import torch.distributed as distributed
from ray._private import node, ray_constants, services, worker

_PROBE_SECONDS = 5
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def connect(address: str | None = None) -> str:
    """Make sure that this process is connected to Ray, and return the cluster's address."""
    if ray.is_initialized():
        current: str = ray.get_runtime_context().gcs_address
        if address not in (None, "auto") and _endpoint(address) != _endpoint(current):
            raise ConnectionError(
                f"This process is connected to the Ray cluster at {current}, not to {address}. "
                "Leave address out, or call ray.shutdown() first."
            )
        return current
    if address in (None, "auto"):
        address = services.get_ray_address_from_environment(address, None)  # type: ignore[arg-type]
    if address in (None, "local"):
        # Even with the dashboard and usage statistics off, Ray starts an API server that asks
        # three cloud metadata services where it runs. No setting stops that, and nothing needs it.
        with _on_loopback(), patch.object(node.Node, "start_api_server"):
            ray.init("local", include_dashboard=False)
    else:
        _join(address)
    return connect()


def has_own_ray() -> bool:
    """Whether this process started the Ray that it is connected to."""
    return bool(worker.global_worker.node.is_head())


def claim_name(name: str) -> bool:
    """Raise if another rank has this name on a Ray of its own. False before there are ranks."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return False
    # The store, and no collective call: it may be that only some ranks have such a buffer.
    store, rank = distributed.group.WORLD.get_group_store(), str(distributed.get_rank())  # type: ignore[union-attr]
    first = store.compare_set(f"rbpipe/ray/{name}", "", rank).decode()
    if first != rank:
        raise RuntimeError(
            f"Ranks {first} and {rank} have each started a Ray of their own, so their buffers "
            f"named {name!r} would share nothing. Run `ray start --head` first, or give every rank "
            "one cluster's address=. For a buffer on each rank, leave name out."
        )
    return True


def _endpoint(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdigit()):
        raise ValueError(
            f"{address!r} is not the 'host:port' of a cluster's head node. Run the program on a "
            "node of the cluster, for instance with `ray job submit`."
        )
    host = host.strip("[]")
    return "localhost" if host in ("127.0.0.1", "::1") else host, int(port)


def _join(address: str) -> None:
    host, port = _endpoint(address)
    try:  # Ray itself would try again for many minutes
        socket.create_connection((host, port), _PROBE_SECONDS).close()
    except OSError as error:
        raise ConnectionError(
            f"No Ray cluster answers at {address} ({error}). Start it, or correct address= or "
            "RAY_ADDRESS. With neither, a local Ray is started."
        ) from None
    with _on_loopback() if host == "localhost" else contextlib.nullcontext():
        ray.init(address)


@contextlib.contextmanager
def _on_loopback() -> Iterator[None]:
    """Ray's processes inherit the variables. This one read them when it imported Ray."""
    with (
        patch.dict(os.environ, _LOOPBACK_ONLY),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield
