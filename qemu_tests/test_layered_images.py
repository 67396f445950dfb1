"""Images that keep their layers, in real VMs."""

import hashlib
import json
import os
import tarfile

import pytest

from keelvm import Sandbox
from keelvm.home import images as named
from keelvm.home import warm
from keelvm.server.native import uploads
from keelvm_build.images import stacking
from keelvm_build.images.settings import Settings
from qemu_tests.benchmarks import families
from qemu_tests.support import ARCH, make_busybox_root
from tests import images, remote
from tests.images import entry, hardlink, symlink, tool
from tests.support import keelvm, noise, sh

LARGE = noise(300_000) + bytes(400_000) + b"end"


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path / "home"))


@pytest.fixture
def tall(tmp_path):
    """An image of 127 layers, by its name."""
    busybox = (make_busybox_root(tmp_path / "root") / "bin/busybox").read_bytes()
    bottom = [entry("bin/busybox", busybox, mode=0o755), symlink("bin/sh", "busybox")]
    bottom += [entry("large", LARGE, pax_headers={"SCHILY.xattr.user.note": "kept"})]
    bottom += [entry("one", b"1", uid=7, gid=8), entry("gone/file", b""), entry("opaque/old", b"")]
    bottom += [entry(f"many/{number}", b"%d" % number) for number in range(2000)]
    bottom += [entry("run/sshd", mode=0o711), entry("run/db", uid=1000), entry("run/db/a", b"a")]
    bottom += [entry("run/big", LARGE * 2), symlink("run/link", "db"), entry("run/lock/mine")]
    top = [hardlink("twin", "one"), entry(".wh.gone", b""), entry("opaque/.wh..wh..opq", b"")]
    top += [entry("null", type=tarfile.CHRTYPE, devmajor=1, devminor=3)]
    middle = [[entry(f"each/{n}", b"%d\n" % n), entry("last", b"%d" % n)] for n in range(125)]
    layers = images.make_layers(tmp_path, [bottom, *middle, top])
    named.add("tall", stacking.make_image(layers, Settings(), ARCH, "tall"))
    return "tall"


def check_content(box):
    assert sh(box, "busybox cat each/* | busybox sort -n").split() == [*map(str, range(125))]
    assert sh(box, "busybox sha256sum < large").startswith(hashlib.sha256(LARGE).hexdigest())
    assert sh(box, "busybox cat last many/0 many/1500 many/999") == "12401500999"


def test_127_layers_read_as_one_root_through_forks_pauses_and_boots(tall):
    with Sandbox.start("tall", image=tall) as box:
        assert warm.every() == []
        assert sh(box, "busybox ls -A opaque; busybox test -e gone || echo gone") == "gone\n"
        assert sh(box, "busybox stat -c '%h %u:%g %t:%T' twin null") == "2 7:8 0:0\n1 0:0 1:3\n"
        assert box.files.xattrs("/large") == {"user.note": b"kept"}
        assert sh(box, "cd /run; busybox stat -c '%a %u' sshd db lock/mine").split() == [
            *("711", "0", "755", "1000", "755", "0")
        ]
        assert (box.files.read("/run/link/a"), box.files.read("/run/big")) == (b"a", LARGE * 2)
        sh(box, "echo -n 2 >> one; busybox mv many moved; busybox mv moved many")
        [copy] = box.fork(1)
        with copy:
            check_content(copy)
        check_content(box)
        box.pause()
    with Sandbox.start("tall") as box:
        check_content(box)
    assert keelvm("images", "rm", tall).returncode == keelvm("prune").returncode == 0
    with Sandbox.start("tall") as box:
        check_content(box)
        assert box.files.read("/twin") == b"12"


@pytest.mark.slow
def test_a_second_start_is_warm_and_a_snapshot_moves_with_or_without_its_image(
    tall, tmp_path, monkeypatch
):
    for count in (0, 1):
        with Sandbox.start(image=tall) as box:
            assert len(warm.every()) == count
            box.snapshot(f"saved{count}")
    whole, rest = tmp_path / "whole", tmp_path / "rest"
    keelvm("snapshot", "export", "saved0", "-o", whole)
    keelvm("snapshot", "export", "saved1", "--without-image", "-o", rest)
    with tarfile.open(rest) as tar:
        assert not [name for name in tar.getnames() if name.startswith(("layer-", "image"))]

    monkeypatch.setenv("KEELVM_HOME", str(tmp_path / "another home"))
    assert b"without its image.sqfs" in keelvm("snapshot", "import", rest).stderr
    assert [keelvm("snapshot", "import", file).returncode for file in (whole, rest)] == [0, 0]
    with Sandbox.start(snapshot="saved1") as box:
        check_content(box)


@pytest.mark.slow
def test_a_server_is_sent_only_the_layers_that_it_lacks(tall, tmp_path, monkeypatch):
    bottom = [entry("bin/busybox", (tmp_path / "root/bin/busybox").read_bytes(), mode=0o755)]
    for name in ("one", "two"):
        layers = images.make_layers(tmp_path, [bottom, [entry("name", name.encode())]])
        named.add(name, stacking.make_image(layers, Settings(), ARCH, name))
    own, sizes, add = dict(os.environ), [], uploads.add

    def counted(key, file, digest):
        sizes.append(file.stat().st_size)
        add(key, file, digest)

    monkeypatch.setattr(uploads, "add", counted)
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path / "server"))
    with remote.serving() as server:
        for name, sends_busybox in (("one", True), ("two", False)):
            sizes.clear()
            command = ["run", "--image", name, "--", "/bin/busybox", "cat", "/name"]
            assert keelvm("-H", server.url, *command, env=own).stdout == name.encode()
            assert (sum(sizes) > 100_000) == sends_busybox


@pytest.mark.huge
@pytest.mark.timeout(3 * 3600)
def test_200_images_of_a_family_take_the_room_of_few(tmp_path):
    def room():
        return int(tool("du", "-sB1", os.environ["KEELVM_HOME"]).split()[0])

    rooms = []
    with families.serving(tmp_path) as family:
        for number in range(200):
            done = keelvm("run", "--image", family.member(number), "--", "cat", "/number")
            assert done.stdout == b"%d" % number, done.stderr
            rooms.append(room())
    rows = json.loads(keelvm("df", "--json").stdout)
    counted = sum(row["size"] for row in rows if row["kind"] != "parts")
    print(f"one: {rooms[0]:,}, all: {rooms[-1]:,}, by df: {counted:,}")
    assert rooms[-1] < 2.5 * rooms[0]
    assert abs(counted / room() - 1) < 0.02
