"""Sandboxes on Ray. `test_ray.py` runs these."""

import os
import runpy
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import e2b
import pytest
import ray
from ray.util import placement_group_table
from ray_cluster import ADDRESS, eventually

from keelvm import Pool, Sandbox, build_image
from keelvm.integrations.ray import Cluster
from keelvm_build.architectures import ALL, HOST
from vsock_rpc import GuestLost

EXAMPLE = Path(__file__).parents[2] / "examples/ray_rollouts/rollouts.py"
KEELVM = Path(sys.executable).with_name("keelvm")
SMALL = {"memory": "256M"}


@pytest.fixture
def cluster():
    return Cluster()


def test_sixty_rollouts_outlast_a_node(machines, cluster):
    seen = []

    def on_result(number, result):
        seen.append(number)
        if len(seen) == 30:
            machines.lose(
                eventually(lambda: [h for h in machines.homes if list(h.glob("sandboxes/tmp-*"))])[
                    0
                ]
            )

    results = runpy.run_path(str(EXAMPLE))["run"](cluster, 5, on_result)
    assert (results, len(machines.homes)) == ({n: 7 * n for n in range(60)}, 2)


def test_forks_fill_their_node_and_a_full_cluster_waits_for_a_new_one(machines, cluster):
    with cluster.start(cpus=1, **SMALL) as box, ThreadPoolExecutor() as threads:
        box.files.write("/mark", "kept")
        [near] = box.fork()
        far = box.fork(4)
        homes = [machines.home_of(one.name) for one in (box, near, *far)]
        assert (homes[0] == homes[1], len(set(homes))) == (True, 3)
        assert (
            ray.get(ray.remote(num_cpus=0)(lambda b: b.files.read("/mark")).remote(far[0]))
            == b"kept"
        )
        assert len({info.node for info in cluster.list()}) == 3

        waiting = threads.submit(cluster.start, **SMALL)
        eventually(lambda: any(g["state"] == "PENDING" for g in placement_group_table().values()))
        new = machines.add()
        with waiting.result() as last:
            assert machines.home_of(last.name) == new
            machines.lose(new)
            with pytest.raises(GuestLost):
                last.run(["true"])
        for copy in (near, *far):
            with copy:
                assert copy.files.read("/mark") == b"kept"


def test_a_start_that_no_node_could_hold_says_what_it_waits_for(machines, cluster, caplog):
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(cluster.start, cpus=3, **SMALL)
        try:
            eventually(lambda: "no node of the cluster has 3 CPUs and 256" in caplog.text)
        finally:
            large = machines.add(cpus=3)
            waiting.result().stop()
    machines.lose(large)


def test_a_node_is_sent_only_the_layers_that_it_lacks(machines, cluster, tmp_path):
    def traffic():
        """This network namespace carries nothing but the cluster's."""
        return int(Path("/proc/net/dev").read_text().split("lo:")[1].split()[0])

    def sent_for(word):
        (tmp_path / "Dockerfile").write_text(f"FROM minimal\nRUN echo {word} > /word")
        image, before = build_image(tmp_path, name=word, allow=[]), traffic()
        with ExitStack() as held:  # Each fills a node. The first is sent to it, and the rest fetch.
            boxes = [held.enter_context(cluster.start(image=image, cpus=2)) for _ in range(3)]
            assert len({machines.home_of(box.name) for box in boxes}) == 3
            assert [box.files.read("/word").decode().strip() for box in boxes] == [word] * 3
        return traffic() - before

    first, second = sent_for("first"), sent_for("second")
    assert second < first / 10


def test_a_start_and_a_fork_wait_for_a_node_of_their_architecture(machines):
    other = machines.add(KEELVM_ARCH=next(arch.name for arch in ALL if arch.is_foreign))
    start = partial(Cluster().start, arch=HOST.name, cpus=2, **SMALL)
    boxes = [start() for _ in range(3)]  # Each fills a node.
    with ThreadPoolExecutor() as threads:
        for make in (start, lambda: boxes[0].fork()[0]):
            assert other not in [machines.home_of(box.name) for box in boxes]
            waiting = threads.submit(make)
            assert not wait([waiting], timeout=30).done
            boxes.pop().stop()
            boxes.append(waiting.result())
    assert other not in [machines.home_of(box.name) for box in boxes]
    for box in boxes:
        box.stop()
    machines.lose(other)


def test_a_restarted_actor_finds_its_vms_and_a_dead_drivers_end(machines, cluster):
    program = f"""import os, ray; from keelvm.integrations.ray import Cluster
ray.init(address={machines.ray.address!r}, _node_ip_address={ADDRESS!r})
print(Cluster().start(memory="256M").name, flush=True); os.kill(os.getpid(), 9)"""
    with Pool(1, host=cluster.host, **SMALL) as pool, pool.take("named") as box:
        job = box.spawn(["cat"], stdin=True)
        for actor in ray.util.list_named_actors(all_namespaces=True):
            ray.kill(ray.get_actor(**actor), no_restart=False)
        orphan = subprocess.run(
            [sys.executable, "-c", program], stdout=subprocess.PIPE, text=True
        ).stdout.split()[-1]
        assert machines.home_of(orphan)
        job.stdin.write("alive")
        job.stdin.close()
        assert job.wait().stdout == b"alive"
    folder = machines.home_of(orphan) / "sandboxes" / orphan
    eventually(lambda: {i.name: i.state for i in cluster.list()}[orphan] == "paused")
    with cluster.connect(orphan) as woken:
        eventually(lambda: not groups_in_use())
        assert (woken.run(["true"]).exit_code, groups_in_use(), folder.exists()) == (0, 1, True)
        woken.remove()
    with cluster.start("named") as again:
        again.remove()


def groups_in_use():
    return sum(group["state"] != "REMOVED" for group in placement_group_table().values())


def test_a_name_is_one_sandbox_even_while_its_node_is_down(machines, cluster):
    def start(_):
        return Cluster().start("one", exist_ok=True, cpus=2, **SMALL)  # Each would fill a node.

    with ThreadPoolExecutor() as threads:
        boxes = list(threads.map(start, range(3)))
    assert [info.name for info in cluster.list()] == ["one"]
    assert len({box.info().boot for box in boxes}) == 1
    machines.lose(machines.home_of("one"))

    def refusal():
        with pytest.raises(GuestLost) as error:
            start(0)
        return str(error.value)

    eventually(lambda: "which is down" in refusal())  # Ray takes a moment to list it as dead.
    cluster.forget("one")
    start(0).remove()


@contextmanager
def front(machines, port):
    env = os.environ | {"RAY_ADDRESS": machines.ray.address}
    command = [KEELVM, "serve", "--ray", f"--listen=127.0.0.1:{port}", "--memory=256M"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            printed = {}
            while "E2B_MAX_CONNECTIONS" not in printed:
                printed.update([shlex.split(server.stdout.readline())[1].split("=", 1)])
            with mock.patch.dict(os.environ, printed):
                yield
        finally:
            server.terminate()


def test_one_url_serves_both_apis(machines):
    with front(machines, 8024), Sandbox.start(**SMALL) as box:
        assert box.run("echo own").stdout == b"own\n"
        recipe = (
            e2b.Template()
            .from_image("minimal")
            .set_start_cmd("echo up > mark", e2b.wait_for_file("mark"))
        )
        e2b.Template.build(recipe, "site")
        theirs = [e2b.Sandbox.create("site", request_timeout=240) for _ in range(3)]
        theirs[0].pause()
        theirs[0].connect(request_timeout=240)
        assert [one.commands.run("cat mark").stdout for one in theirs] == ["up\n"] * 3
        assert len({machines.home_of(f"e2b-{one.sandbox_id}") for one in theirs}) > 1
        table = subprocess.check_output([KEELVM, "ls"], text=True)
        assert (table.split("\n")[0].endswith("NODE"), table.count(ADDRESS)) == (True, 4)
        assert [one.kill() for one in theirs] == [True] * 3
        assert e2b.Template.delete("site")
