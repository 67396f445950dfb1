"""Layered images, read by squashfs's own tools and compared with what mksquashfs makes."""

import io
import os
import tarfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from keelvm_build import disks, layered, store
from keelvm_build.architectures import HOST
from keelvm_build.host.tools import BuildError
from keelvm_build.images import making, stacking
from keelvm_build.images.settings import Settings, read_user
from keelvm_build.images.tree import BLOCK
from tests.images import entry, hardlink, make_layered, one_file, symlink, tool, write_tar
from tests.support import noise

CAPABILITY = {"SCHILY.xattr.security.capability": "\x01\0\0\x02\0\x20" + "\0" * 14}
ODD = [
    entry("empty", b""),
    entry("one block", noise(BLOCK)),
    entry("most of one", noise(BLOCK - 1)),
    entry("holes", bytes(2 * BLOCK) + noise(BLOCK + 1) + bytes(3 * BLOCK)),
    entry("text", b"line\n" * 100_000, mode=0o6751, uid=2**32 - 2, gid=70_000, mtime=1234),
    entry("ping", b"x", pax_headers=CAPABILITY | {"SCHILY.xattr.user.long": "v" * 20_000}),
    entry("labelled", pax_headers={"SCHILY.xattr.user.a": "", "SCHILY.xattr.trusted.b": "c"}),
    entry("null", type=tarfile.CHRTYPE, devmajor=1, devminor=3),
    entry("disk", type=tarfile.BLKTYPE, devmajor=259, devminor=70_000),
    entry("pipe", type=tarfile.FIFOTYPE),
    entry(os.fsdecode(b"\xff" * 255), b"not UTF-8"),
    entry("deep/" * 300 + "file", b"x"),
    symlink("far", "a/" * 2000),
    *(entry(f"many/{number}", noise(number % 200, number)) for number in range(3000)),
]


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path / "home"))


def contents(disk):
    """All that it says about each path. A hard link names the first path of its file."""
    with tarfile.open(fileobj=io.BytesIO(tool("sqfs2tar", disk))) as tar:
        return {
            info.name: (
                info.get_info(),
                info.pax_headers,
                info.isreg() and tar.extractfile(info).read(),
            )
            for info in tar
        }


def test_each_kind_of_entry_is_as_mksquashfs_has_it(tmp_path):
    making.build(making.Recipe(str(write_tar(tmp_path / "tar", ODD))), flat := tmp_path / "flat")
    digest = make_layered(tmp_path, [ODD[::2], [], ODD[1::2], []])
    assert contents(one_file(digest)) == contents(flat)
    making.flatten(digest, tmp_path / "again", HOST)
    assert contents(tmp_path / "again") == contents(flat)
    converted = stacking.make_image(stacking.layers_of(store.add(flat)), Settings(), HOST, "")
    assert contents(one_file(converted)) == contents(flat)


paths = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join)
entries = st.one_of(
    st.builds(entry, paths, st.sampled_from([None, None, b"", b"small", b"x" * BLOCK])),
    st.builds(symlink, paths, paths),
    st.builds(hardlink, paths, st.just("first")),
    paths.map(lambda path: entry(f"{path[:-1]}.wh.{path[-1]}", b"")),
    paths.map(lambda path: entry(f"{path}/.wh..wh..opq", b"")),
)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(stack=st.lists(st.lists(entries, max_size=6), max_size=4))
def test_any_stack_is_the_same_layered_and_flattened(tmp_path, stack):
    try:
        digest = make_layered(tmp_path, [[entry("first", b"1")], *stack])
    except BuildError as error:
        assert "is not a folder" in str(error)  # noqa: PT017
        return
    making.flatten(digest, tmp_path / "flat", HOST)
    assert contents(one_file(digest)) == contents(tmp_path / "flat")


def test_a_removed_file_is_not_in_the_flattened_image(tmp_path):
    secret = noise(1000)
    digest = make_layered(tmp_path, [[entry("key", secret)], [entry(".wh.key", b""), entry("a")]])
    making.flatten(digest, tmp_path / "flat", HOST)
    assert secret in one_file(digest).read_bytes()
    assert secret not in (tmp_path / "flat").read_bytes()


def test_folders_are_laid_out_by_name_whichever_layer_has_them(tmp_path):
    """Or a guest that walks the tree would read a block of the tables for each folder."""

    def tables(*names):
        digest = make_layered(tmp_path, [[entry(name), entry(f"{name}/in")] for name in names])
        return one_file(digest).read_bytes()[-layered.parts(store.path(digest))[-1].size :]

    assert tables("c", "a", "b") == tables("a", "b", "c")


def test_the_host_reads_settings_and_manifests_from_the_header(tmp_path):
    users = [entry("etc/passwd", b"app:x:7:8::/:/bin/sh")]
    image = store.path(make_layered(tmp_path, [users], User="app"))
    assert read_user(image) == (7, 8)
    harness, root = stacking.make_harness(layered.layers(image))
    assert f"{disks.read_manifest(store.path(harness)).mount}/root" == root
    assert disks.read_file(one_file(harness), "root/etc/passwd").startswith(b"app:")


@pytest.mark.parametrize(
    "bad",
    [
        entry("a" * 256, b""),
        entry("a", b"", uid=2**32),
        entry("a", type=tarfile.CHRTYPE, devmajor=4096),
        symlink("a", "b" * 4096),
    ],
)
def test_an_entry_that_no_file_can_be_is_refused(tmp_path, bad):
    with pytest.raises(BuildError, match="that no file can have"):
        make_layered(tmp_path, [[bad]])


def test_a_damaged_or_newer_image_is_named(tmp_path):
    whole = store.path(make_layered(tmp_path, [[entry("a")]])).read_bytes()
    for content, reason in [
        (whole[:-1], "truncated"),
        (whole.replace(b'"layers"', b'"others"'), "damaged"),
        (whole.replace(b"image 1", b"image 2"), "newer keelvm"),
    ]:
        (tmp_path / "image").write_bytes(content)
        with pytest.raises(BuildError, match=reason):
            layered.parts(tmp_path / "image")
