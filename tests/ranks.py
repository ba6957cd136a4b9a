"""Real gloo processes on loopback."""

import datetime
import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor

import torch.distributed


def _as_rank(rank, world, port, environment, function, args):
    os.environ.update(
        environment,  # a fork server has that of the test that started it
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo",
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world),
    )
    patience = datetime.timedelta(seconds=120)
    torch.distributed.init_process_group("gloo", rank=rank, world_size=world, timeout=patience)
    return function(rank, *args)


def on_two_ranks(function, *args, method="fork"):
    return on_ranks(2, function, *args, method=method)


def on_ranks(world, function, *args, method="fork"):
    context = multiprocessing.get_context(method)
    with socket.socket() as reserved, ProcessPoolExecutor(world, context) as pool:
        # While it is bound and does not listen, rank 0 can have the port and nobody is given it.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        common = world, reserved.getsockname()[1], dict(os.environ), function, args
        ranks = [pool.submit(_as_rank, rank, *common) for rank in range(world)]
        return [rank.result() for rank in ranks]
