"""Sixty rollouts on a Ray cluster, each in its own copy of one prepared sandbox.

Run it where Ray runs: python rollouts.py [RAY_ADDRESS]
"""

import os
import sys

import ray

from keelvm.integrations.ray import Cluster
from vsock_rpc import GuestLost

COUNT = 60


@ray.remote(num_cpus=0, max_retries=5, retry_exceptions=[GuestLost])
def rollout(cluster, snapshot, number):
    """If its sandbox's node is lost, Ray runs it again, and the new sandbox goes elsewhere."""
    with cluster.start(snapshot=snapshot) as box:
        # An agent's turns would go here.
        box.run(f"echo $(( $(cat /task) * {number} )) >> /answer", check=True)
        return int(box.files.read_text("/answer"))


def run(cluster, at_once, on_result=print):
    with cluster.start(memory="256M") as box:
        box.files.write("/task", "7")
        snapshot = box.snapshot(f"rollouts-{os.urandom(4).hex()}")
    try:
        waiting, running, results = list(range(COUNT)), {}, {}
        while waiting or running:
            while waiting and len(running) < at_once:
                number = waiting.pop(0)
                running[rollout.remote(cluster, snapshot, number)] = number
            [done], _ = ray.wait(list(running))
            results[number := running.pop(done)] = ray.get(done)
            on_result(number, results[number])
        return results
    finally:
        cluster.remove_snapshot(snapshot)


if __name__ == "__main__":
    run(Cluster(*sys.argv[1:]), int(ray.cluster_resources()["CPU"]))
