"""A real Ray cluster on this machine: a head, and three nodes that each have their own home.

This is a plugin, which the fixture `run_in_a_cluster` loads.
"""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import ray
from ray import cluster_utils
from ray.util import placement_group_table

assert os.environ.get("IS_ISOLATED"), "Ray runs only in namespaces of its own"

ADDRESS = "10.99.0.1"


def eventually(condition):
    deadline = time.monotonic() + 180
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never became true"
        time.sleep(0.5)
    return value


class Machines:
    def __init__(self, folders):
        self._folders, self.homes = folders, {}
        head = {"num_cpus": 0, "include_dashboard": False, "node_ip_address": ADDRESS}
        self.ray = cluster_utils.Cluster(initialize_head=True, head_node_args=head)
        ray.init(address=self.ray.address, _node_ip_address=ADDRESS, log_to_driver=False)

    def add(self, cpus=2, **env):
        home = self._folders.mktemp("node")
        with mock.patch.dict(os.environ, KEELVM_HOME=str(home), **env):
            self.homes[home] = self.ray.add_node(
                num_cpus=cpus, node_ip_address=ADDRESS, memory=6 << 30
            )
        return home

    def home_of(self, name):
        [home] = [home for home in self.homes if (home / "sandboxes" / name).exists()]
        return home

    def lose(self, home):
        """As if its power had gone: all its processes end at once. /proc has only our own."""
        node, mark = self.homes.pop(home), f"KEELVM_HOME={home}\0".encode()
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (
                    mark in (process / "environ").read_bytes()
                    and b"keelvm." in (process / "cmdline").read_bytes()
                ):
                    os.kill(int(process.name), signal.SIGKILL)
        self.ray.remove_node(node, allow_graceful=False)

    def are_empty(self):
        left = [path for home in self.homes for path in home.glob("s[an]*/[!.]*")]
        return not left and all(g["state"] == "REMOVED" for g in placement_group_table().values())


@pytest.fixture(scope="module")
def cluster_machines(tmp_path_factory):
    yield (machines := Machines(tmp_path_factory))
    ray.shutdown()  # First, since a driver that loses its raylet exits with a failure.
    machines.ray.shutdown()


@pytest.fixture(autouse=True)
def machines(cluster_machines):
    while len(cluster_machines.homes) < 3:
        cluster_machines.add()
    yield cluster_machines
    eventually(cluster_machines.are_empty)
