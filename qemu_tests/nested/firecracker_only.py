"""Run by test_firecracker.py, where KVM works."""

import os
import subprocess
from pathlib import Path

import pytest

from keelvm import BootError, Sandbox
from qemu_tests.support import describe
from tests.support import eventually, sh

KERNEL = os.environ.get("KEELVM_TEST_KERNEL", "debian")


def api(name, method, path, body=None):
    command = ["curl", "-sSf", "--unix-socket", "api.sock", "-X", method, f"http://vm{path}"]
    command += ["-d", body] if body else []
    return subprocess.check_output(command, cwd=describe(name).folder)


def test_auto_takes_it_with_flushes_on_and_ctrl_alt_del_shuts_down_in_order(busybox_image):
    with Sandbox.start("cad", image=busybox_image, memory="256M", kernel=KERNEL) as box:
        assert describe("cad").vmm == "firecracker"
        assert b'"cache_type":"Writeback","path_on_host":"vda.ext4"' in api(
            "cad", "GET", "/vm/config"
        ).replace(b'"is_read_only":false,', b"")
        job = box.spawn(
            "trap 'echo bye > /said; exit' TERM; echo up; sleep 999 & wait", detach=True
        )
        assert next(job.lines()) == "up"
        api("cad", "PUT", "/actions", '{"action_type": "SendCtrlAltDel"}')
        eventually(lambda: describe("cad").state == "stopped", 300)
    folder = Path(describe("cad").folder)
    assert b"keelvm: stopped" in (folder / "console.log").read_bytes()
    said = subprocess.run(
        ["/usr/sbin/debugfs", "-R", "cat upper/said", folder / "vda.ext4"], capture_output=True
    )
    assert said.stdout == b"bye\n"


def test_its_errors_come_in_its_own_words(busybox_image):
    with pytest.raises(BootError, match=r"refused PUT /machine-config: .*vCPU"):
        Sandbox.start(image=busybox_image, cpus=33, vmm="firecracker", kernel=KERNEL)


def test_a_warm_start(busybox_image):
    options = {"image": busybox_image, "memory": "256M", "kernel": KERNEL, "warm": True}
    with Sandbox.start(**options) as one, Sandbox.start(**options) as two:
        draws = {sh(box, "busybox od -N16 /dev/urandom; busybox hostname") for box in (one, two)}
        assert len({line for draw in draws for line in draw.splitlines()[::2]}) == 4
