"""Harness services. One VM has all eight disks, and a second shares them."""

import json
import os
import shutil
import subprocess
import urllib.request
from pathlib import Path

import pytest

import vsock_rpc
from keelvm import Sandbox, SandboxError
from keelvm_build import cache, debian
from keelvm_build.architectures import HOST
from qemu_tests.support import describe, make_harness
from tests.support import eventually, keelvm, noise, sh

TOKEN = os.urandom(16).hex()
MANIFESTS = {
    "web": """
        command = ["busybox", "httpd", "-f", "-p", "127.0.0.1:8080"]
        ready = { port = 8080 }
    """,
    "worker": """
        command = "echo $MODE $(busybox id -u) $PWD; echo $TOKEN > /dev/shm/token; exec sleep 999"
        env = { MODE = "slow", TOKEN = "overridden" }
        user = 1000
        workdir = "/tmp"
        ready = { command = ["busybox", "test", "-s", "/dev/shm/token"] }
    """,
    "third-time": """
        command = "echo try; echo >> /run/tries; [ $(busybox wc -l < /run/tries) -ge 3 ] && ./stay"
        ready = { file = "/run/up" }
    """,
    "once": 'command = ["echo", "done"]',
    **{f"tool{number}": 'path = ["bin"]' for number in range(4)},
}


@pytest.fixture(scope="module")
def eight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eight")
    stay = "#!/bin/sh\necho > /run/up; exec sleep 999\n"
    return [
        make_harness(
            folder,
            name,
            f"/opt/{name}",
            {f"bin/{name}": f"#!/bin/sh\necho {name}\n", "stay": stay, "page": name},
            manifest,
        )
        for name, manifest in MANIFESTS.items()
    ]


@pytest.fixture(scope="module")
def box(busybox_image, eight):
    flags = [word for disk in eight for word in ("--harness", disk)]
    flags += ["--image", busybox_image, "--wait", "--harness-env", "worker:TOKEN"]
    done = keelvm("start", "eight", *flags, env=os.environ | {"TOKEN": TOKEN})
    assert done.returncode == 0, done.stderr
    with Sandbox.connect("eight") as box:
        yield box
        box.remove()


def states(box):
    return {service.name: (service.state, service.restarts) for service in box.services()}


def test_start_has_waited_for_each_kind_of_readiness(box):
    assert states(box) == {
        "once": ("exited", 0),
        "third-time": ("ready", 2),
        "web": ("ready", 0),
        "worker": ("ready", 0),
    }
    with box.forward(8080) as forward:
        assert urllib.request.urlopen(f"http://127.0.0.1:{forward.port}/page").read() == b"web"
    assert sh(box, "tool0; tool3; echo $TOKEN$MODE") == "tool0\ntool3\n\n"
    assert keelvm("shell", "eight", input=b"tool2").stdout == b"tool2\n"


def test_ps_and_logs_show_them(box):
    assert keelvm("logs", "eight", "third-time").stdout == b"try\n" * 3
    assert keelvm("logs", "eight", "worker").stdout == b"slow 1000 /tmp\n"
    rows = [line.split() for line in keelvm("ps", "eight").stdout.decode().splitlines()]
    assert ["third-time", "ready", "2", "it", "exited", "with", "code", "1"] in rows
    jobs = {job["id"]: job for job in json.loads(keelvm("ps", "eight", "--json").stdout)}
    assert sorted(jobs) == ["once.1", "third-time.3", "web.1", "worker.1"]
    assert jobs["third-time.3"]["service_info"]["restarts"] == 2


def test_one_that_is_killed_comes_back(box):
    assert keelvm("kill", "eight", "web").returncode == 0
    eventually(lambda: states(box)["web"] == ("ready", 1))


def test_the_token_is_in_no_command_line_and_no_file(box):
    assert sh(box, "cat /dev/shm/token; busybox sync") == TOKEN + "\n"
    assert TOKEN not in box.files.read_text("/proc/cmdline")
    info = describe("eight")
    for pid in (info.vmm_pid, int(Path(info.folder, "supervisor.pid").read_text())):
        assert TOKEN.encode() not in Path(f"/proc/{pid}/cmdline").read_bytes()
    box.files.write("/control", "found-on-disk")
    command = ["tar", "-cS", "-C", info.folder, "--exclude=*.sock", "."]
    stored = subprocess.run(command, capture_output=True).stdout  # It may see a file change.
    assert b"found-on-disk" in stored
    assert TOKEN.encode() not in stored
    with pytest.raises(vsock_rpc.InvalidArgument, match="tool0"):
        box.configure(harness_env={"tool0": {"A": "b"}})
    with pytest.raises(SandboxError, match="no harness of that name"):
        Sandbox.start(harness_env={"typo": {"A": "b"}})


def test_the_disks_are_shared_in_any_order_and_a_failure_leaves_the_rpc_up(
    box, busybox_image, eight, tmp_path
):
    manifest = 'command = "echo why >&2; exit 7"\nready.port = 1'
    broken = make_harness(tmp_path, "broken", "/opt/b", {}, manifest)
    with pytest.raises(vsock_rpc.ServiceFailed, match=r"code 7\. Its last output:\n  why"):
        Sandbox.start("nine", image=busybox_image, harnesses=[broken, *eight[::-1]], wait=True)
    with Sandbox.connect("nine") as other:
        assert sh(other, "tool1; cat /opt/web/page") == "tool1\nweb"
        assert states(other)["broken"][0] == "failed"
        files = [Path(describe(name).folder, "harness-web.sqfs") for name in ("eight", "nine")]
        assert files[0].samefile(files[1])
        other.remove()


SERVER = """
const fs = require("fs");
fs.appendFileSync("/root/visits", "%s\\n");
require("http").createServer((_, out) => out.end(fs.readFileSync("/root/visits"))).listen(3000);
"""
NODE = f"""
path = "usr/bin"
# Debian's build looks for some of its own modules by an absolute path.
command = "ln -sfn $PWD/usr/share/nodejs /usr/share/nodejs && exec node server.js"
env = {{ LD_LIBRARY_PATH = "/opt/agent/{HOST.libraries}" }}
ready = {{ port = 3000 }}
"""


@pytest.mark.huge
def test_a_324_mb_node_runtime_is_swapped_from_v1_to_v2_over_one_disk(tmp_path):
    def fetch(into):
        debian.extract(debian.read_index().closure(["nodejs"]), into / "root")

    node = cache.entry("node_package", [], fetch) / "root/usr"
    shutil.copytree(node, tmp_path / "agent.source/usr", symlinks=True)
    filler = b"".join(noise(1_000_000, seed) for seed in range(260))
    seen = []
    for version in ("v1", "v2"):
        files = {"server.js": SERVER % version, "filler": filler}
        disk = make_harness(tmp_path, "agent", "/opt/agent", files, NODE)
        assert disk.stat().st_size >= 324_000_000
        with (
            Sandbox.start("agent", harnesses=[disk], wait=True) as box,
            box.forward(3000) as port,
        ):
            seen.append(urllib.request.urlopen(f"http://127.0.0.1:{port.port}").read())
    assert seen == [b"v1\n", b"v1\nv2\n"]
    shutil.rmtree(tmp_path)
