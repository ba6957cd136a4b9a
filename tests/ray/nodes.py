"""Further Ray nodes on loopback, beside the local Ray that ``connect`` starts.

In Ray 2.61 only a head's API server asks cloud metadata addresses, or a node that finds a TPU.
``connect`` leaves out that server, and these nodes are no heads and look for no TPU.
"""

import contextlib
import ipaddress
import uuid

import psutil
import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from rbpipe.ray.runtime import _on_loopback


class Nodes:
    def __init__(self, address):
        self.address, self._running = address, {}

    def add(self, **resources):
        """Start a node with a raylet and an object store of its own, and return its id."""
        own = {uuid.uuid4().hex: 1}
        settings = RayParams(
            gcs_address=self.address,
            node_ip_address="127.0.0.1",
            num_cpus=0,  # or Ray starts idle workers
            num_gpus=0,
            resources={"TPU": 0, **own, **resources},
            object_store_memory=100 << 20,
            include_log_monitor=False,
            node_manager_port=0,
            min_worker_port=0,
            max_worker_port=0,
            dashboard_agent_listen_port=None,
        )
        with _on_loopback():
            node = Node(settings, head=False, shutdown_at_exit=False)
        self._running[node.node_id] = node
        # The head has learnt of the node once it can send a task there.
        ray.get(ray.remote(num_cpus=0, resources=own)(lambda: None).remote())
        return node.node_id

    def kill(self, node_id):
        """As when a machine fails: none of its processes says goodbye."""
        node = self._running.pop(node_id)
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        raylet.suspend()
        for process in [*raylet.children(recursive=True), raylet]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        node.kill_all_processes(check_alive=False, wait=True)

    def close(self):
        for node_id in list(self._running):
            self.kill(node_id)


def commands_and_addresses():
    """Of this process's descendants: their command lines, and both ends of their sockets."""
    commands, ends = [], []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # Ray ends idle workers
            commands.append(" ".join(process.cmdline()))
            ends += [end for each in process.net_connections() for end in (each.laddr, each.raddr)]
    return commands, [ipaddress.ip_address(end.ip.removeprefix("::ffff:")) for end in ends if end]


def on_each_shard(buffer, function):
    return ray.get(
        [actor.__ray_call__.remote(lambda _: function()) for actor in buffer._link.actors]
    )


def nodes_of(buffer):
    return on_each_shard(buffer, lambda: ray.get_runtime_context().get_node_id())
