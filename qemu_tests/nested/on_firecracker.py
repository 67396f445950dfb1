"""Run by test_nested.py, where KVM works."""

import json
import os
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
from pyroute2 import IPRoute

from keelvm import BootError, Sandbox
from keelvm.home import images as named
from keelvm.vmm import firecracker, layers
from keelvm_build import ext4, store
from keelvm_build.architectures import HOST
from keelvm_build.images import stacking
from keelvm_build.images.settings import Settings
from qemu_tests import manual
from qemu_tests.support import describe, processes_of
from tests.support import eventually, noise, sh

KERNEL = os.environ["KEELVM_TEST_KERNEL"]


def api(name, method, path, body=None):
    command = ["curl", "-sSf", "--unix-socket", "api.sock", "-X", method, f"http://vm{path}"]
    command += ["-d", body] if body else []
    return subprocess.check_output(command, cwd=describe(name).folder)


def test_auto_takes_it_with_flushes_on_and_ctrl_alt_del_shuts_down_in_order(busybox_image):
    with Sandbox.start("cad", image=busybox_image, memory="256M", kernel=KERNEL) as box:
        assert describe("cad").vmm == "firecracker"
        drives = json.loads(api("cad", "GET", "/vm/config"))["drives"]
        assert [d["cache_type"] for d in drives if not d["is_read_only"]] == ["Writeback"]
        job = box.spawn(
            "trap 'echo bye > /said; exit' TERM; echo up; sleep 999 & wait", detach=True
        )
        assert next(job.lines()) == "up"
        api("cad", "PUT", "/actions", '{"action_type": "SendCtrlAltDel"}')
        eventually(lambda: describe("cad").state == "stopped", 300)
    folder = Path(describe("cad").folder)
    assert b"keelvm: stopped" in (folder / "console.log").read_bytes()
    assert ext4.query(folder / "vda.ext4", "cat upper/said") == b"bye\n"
    Sandbox.connect("cad", stopped_ok=True).remove()


def test_its_errors_come_in_its_own_words(busybox_image):
    with pytest.raises(BootError, match=r"refused PUT /machine-config: .*vCPU"):
        Sandbox.start(image=busybox_image, cpus=33, vmm="firecracker", kernel=KERNEL)


def test_a_warm_start(busybox_image):
    options = {"image": busybox_image, "memory": "256M", "kernel": KERNEL, "warm": True}
    with Sandbox.start(**options) as one, Sandbox.start(**options) as two:
        draws = {sh(box, "busybox od -N16 /dev/urandom; busybox hostname") for box in (one, two)}
        assert len({line for draw in draws for line in draw.splitlines()[::2]}) == 4


def test_ten_copies_take_little_memory_each(busybox_image):
    with ExitStack() as stack:
        options = {"image": busybox_image, "memory": "256M", "kernel": KERNEL, "warm": True}
        boxes = [stack.enter_context(Sandbox.start(**options)) for _ in range(10)]
        assert [sh(box, "echo up") for box in boxes] == ["up\n"] * 10
        pids = [pid for box in boxes for pid in processes_of(box.name)]
        texts = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    each = sum(int(re.search(r"Pss:\s*(\d+)", text)[1]) for text in texts) * 1024 / 10
    print(f"each of ten copies takes {each / 1e6:.0f} MB")
    assert each < 40e6


def test_a_layered_image_is_joined_and_its_sandbox_keeps_its_disk(busybox_image, tmp_path):
    with mock.patch.dict(os.environ, KEELVM_CACHE=str(tmp_path)):  # The suite's is read-only.
        layers = stacking.layers_of(store.add(busybox_image))
        named.add("layered", stacking.make_image(layers, Settings(), HOST, "layered"))
    for vmm in ("qemu", "firecracker", "qemu"):
        with Sandbox.start("moved", image="layered", memory="256M", kernel=KERNEL, vmm=vmm) as box:
            said = sh(box, f"echo {vmm} >> /log; cat /log")
    assert said.split() == ["qemu", "firecracker", "qemu"]
    Sandbox.connect("moved", stopped_ok=True).remove()


def test_freed_memory_goes_back_before_and_after_a_snapshot(busybox_image):
    def check(box):
        status = Path(f"/proc/{describe(box.name).vmm_pid}/status")

        def held():
            return int(re.search(r"RssAnon:\s*(\d+)", status.read_text())[1]) << 10

        sh(box, "dd if=/dev/zero of=/dev/shm/held bs=1M count=96")
        full = held()
        box.files.remove("/dev/shm/held")
        eventually(lambda: held() < full - (64 << 20), 300)
        assert box.files.read("/dev/shm/kept") == kept

    with Sandbox.start(image=busybox_image, memory="512M", kernel=KERNEL, warm=False) as box:
        if not json.loads(api(box.name, "GET", "/vm/config"))["balloon"]:
            pytest.skip("this Firecracker takes no reports of free pages")
        box.files.write("/dev/shm/kept", kept := noise(1 << 20))
        check(box)
        with box.fork()[0] as copy:  # Its memory is a mapped file, which is freed in another way.
            check(copy)
            copy.pause()
            copy.resume()
            check(copy)
        check(box)


def test_a_disk_in_layers_moves_here_from_qemu(busybox_image):
    options = {"image": busybox_image, "memory": "256M", "disk_size": "1G", "kernel": KERNEL}
    with Sandbox.start("moved", vmm="qemu", warm=False, **options) as box:
        sh(box, "echo below > /file")
        snapshot = box.snapshot()
        sh(box, "echo above >> /file")
    assert len(layers.chain(Path(describe("moved").folder))) == 2
    with Sandbox.start("moved", vmm="firecracker") as box:
        assert (describe("moved").vmm, sh(box, "cat /file")) == ("firecracker", "below\nabove\n")
        own = box.snapshot()
        sh(box, "rm /file")
        box.restore(own)
        assert sh(box, "cat /file") == "below\nabove\n"
        box.remove()
    with Sandbox.start(snapshot=snapshot, vmm="firecracker", cold=True) as copy:
        assert sh(copy, "cat /file") == "below\n"


@pytest.mark.skipif("KEELVM_TEST_GUEST" not in os.environ, reason="it makes a network device")
def test_a_tap_and_the_gateway_before_and_after_a_pause(busybox_image):
    with IPRoute() as links:
        links.link("add", ifname="tap0", kind="tuntap", mode="tap")
        [index] = links.link_lookup(ifname="tap0")
        links.addr("add", index=index, address="172.16.0.1", prefixlen=30)
        links.link("set", index=index, state="up")
    options = {"image": busybox_image, "memory": "256M", "kernel": KERNEL, "net": "tap:tap0"}
    with (
        socket.create_server(("172.16.0.1", 80)) as server,
        Sandbox.start("tap", allow=["down.test=127.0.0.1:1"], **options) as box,
    ):
        for step in (box.pause, box.remove):
            box.resume()
            job = box.spawn("echo over the tap | busybox nc 172.16.0.1 80")
            with server.accept()[0] as peer:
                assert peer.recv(99) == b"over the tap\n"
            job.wait()
            assert b" 502 " in box.run("busybox wget https://down.test").stderr
            step()


@pytest.fixture
def on_path(monkeypatch):
    folder = os.path.dirname(firecracker.program())
    monkeypatch.setenv("PATH", os.pathsep.join([folder, *os.get_exec_path()]))


def test_the_manuals_own_root(embedded, commands, on_path):
    with manual.vmm(commands("Firecracker"), embedded):
        manual.drive("firecracker:v.sock", embedded)


@pytest.mark.skipif("KEELVM_TEST_GUEST" not in os.environ, reason="it needs root, and writes /srv")
def test_the_manuals_jail(embedded, commands, on_path):
    jail = "/srv/jailer/firecracker/vm1/root"
    # The released binaries are static, but one that was built here may need its libraries.
    needed = subprocess.run(["ldd", firecracker.program()], capture_output=True, text=True).stdout
    for library in re.findall(r"/\S+", needed):
        os.makedirs(jail + os.path.dirname(library), exist_ok=True)
        shutil.copy(library, jail + library)
    manual.run(commands("Firecracker").partition("\nfirecracker ")[0], embedded)
    with manual.vmm(commands("Under the jailer", "firecracker.md"), embedded):
        manual.drive(f"firecracker:{jail}/v.sock", embedded)
