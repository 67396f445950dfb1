"""File calls, as a plain service and a VM must both serve them."""

import errno
import io
import os

import pytest

import vsock_rpc
from tests.support import noise, sh


@pytest.mark.parametrize(
    "content",
    [
        lambda: "é\n".encode(),
        lambda: "é\n",
        lambda: bytearray("é\n".encode()),
        lambda: io.BytesIO("é\n".encode()),
        lambda: io.StringIO("é\n"),
        lambda: iter([b"\xc3", b"", b"\xa9", "\n"]),
    ],
)
def test_content_comes_in_many_forms(guest, work, content):
    guest.files.write(f"{work}/new/folder/f", content())
    assert guest.files.read_text(f"{work}/new/folder/f") == "é\n"


@pytest.mark.parametrize("size", [0, 1 << 20, 4 << 20, (4 << 20) + 1])
def test_sizes_at_the_edges_of_batches(guest, work, size):
    guest.files.write(f"{work}/f", io.BytesIO(noise(size)))
    assert guest.files.read(f"{work}/f") == noise(size)


def test_a_source_that_fails_after_whole_parts_leaves_the_old_content(guest, work):
    def pieces():
        yield from [bytes(3 << 20)] * 3
        raise ZeroDivisionError

    guest.files.write(path := f"{work}/file", "old")
    with pytest.raises(ZeroDivisionError):
        guest.files.write(path, pieces())
    assert guest.files.read(path) == b"old"
    assert [entry.path for entry in guest.files.list(work)] == [path]


def test_a_range_can_be_read(guest, work):
    guest.files.write(f"{work}/f", "0123456789")
    read = guest.files.read
    assert read(f"{work}/f", offset=3, length=4) == b"3456"
    assert read(f"{work}/f", offset=8, length=9) == b"89"
    assert read(f"{work}/f", offset=99) == read(f"{work}/f", length=0) == b""


def test_replacing_goes_through_a_symlink_and_keeps_mode_and_attributes(guest, work):
    files = guest.files
    files.write(f"{work}/real", "old", mode=0o750)
    files.set_xattr(f"{work}/real", "user.note", b"kept")
    files.symlink("real", f"{work}/link")
    files.write(f"{work}/link", "new")
    assert files.stat(f"{work}/link", follow=False).target == "real"
    assert (files.read(f"{work}/real"), files.stat(f"{work}/real").mode) == (b"new", 0o750)
    assert files.xattrs(f"{work}/real") == {"user.note": b"kept"}
    files.set_xattr(f"{work}/real", "user.note", None)
    assert files.xattrs(f"{work}/real") == {}


def test_a_reader_sees_only_old_content_until_the_write_is_whole(guest, address, work):
    guest.files.write(f"{work}/f", "old")
    seen = []

    def pieces():
        for _ in range(3):
            yield bytes(4 << 20)
            seen.append(sh(other, "ls -A; cat f", workdir=work))
        raise RuntimeError("the source broke")

    with vsock_rpc.connect(address) as other, pytest.raises(RuntimeError, match="source broke"):
        guest.files.write(f"{work}/f", pieces())
    assert seen == ["f\nold"] * 3
    assert guest.files.read(f"{work}/f") == b"old"


def test_errors_are_oserrors_that_name_the_path(guest, work):
    files = guest.files
    files.write(f"{work}/file", "")
    for error, path, call in [
        (FileNotFoundError, f"{work}/none", files.read),
        (IsADirectoryError, work, files.read),
        (IsADirectoryError, work, lambda path: files.write(path, "")),
        (NotADirectoryError, f"{work}/file/x", lambda path: files.write(path, "")),
        (FileNotFoundError, f"{work}/a/b", lambda path: files.write(path, "", parents=False)),
        (FileExistsError, f"{work}/file", files.mkdir),
        (NotADirectoryError, f"{work}/file", lambda path: list(files.list(path))),
        (FileNotFoundError, f"{work}/none", files.watch),
        (FileNotFoundError, "", files.remove),
    ]:
        with pytest.raises(error) as raised:
            call(path)
        assert raised.value.filename == path
    with pytest.raises(vsock_rpc.InvalidArgument):
        files.write(f"{work}/a\0b", "")


def test_a_fifo_is_refused_and_devices_do_not_block(guest, work):
    sh(guest, ["mkfifo", f"{work}/fifo"])
    with pytest.raises(OSError, match="FIFO"):
        guest.files.read(f"{work}/fifo")
    with pytest.raises(OSError, match="FIFO"):
        guest.files.write(f"{work}/fifo", "x")
    with pytest.raises(BlockingIOError):
        guest.files.read("/dev/ptmx")
    assert guest.files.read("/dev/zero", length=5) == bytes(5)
    with pytest.raises(OSError, match="No space") as full:
        guest.files.write("/dev/full", "x")
    assert full.value.errno == errno.ENOSPC


def test_a_huge_file_is_not_read_into_memory(guest, work):
    sh(guest, ["truncate", "-s", "2G", f"{work}/huge"])
    with pytest.raises(vsock_rpc.LimitExceeded, match="stream"):
        guest.files.read(f"{work}/huge")
    assert guest.files.read(f"{work}/huge", offset=(2 << 30) - 2) == bytes(2)


@pytest.fixture
def tree(guest, work):
    sh(
        guest,
        "mkdir -p a/b .h; touch x.py .y.py a/z.py a/b/w.txt .h/v.py; ln -s .. a/up",
        workdir=work,
    )
    return lambda entries: sorted(os.path.relpath(entry.path, work) for entry in entries)


def test_listing_goes_to_a_depth_and_follows_no_link(guest, work, tree):
    assert tree(guest.files.list(work)) == [".h", ".y.py", "a", "x.py"]
    assert tree(guest.files.list(f"{work}/a", depth=None)) == ["a/b", "a/b/w.txt", "a/up", "a/z.py"]
    assert "a/b/w.txt" not in tree(guest.files.list(work, depth=2))
    types = {entry.name: entry.type for entry in guest.files.list(f"{work}/a")}
    assert types == {"b": "dir", "up": "symlink", "z.py": "file"}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.py", ["x.py"]),
        (".*.py", [".y.py"]),
        ("**/*.py", ["a/z.py", "x.py"]),
        ("a/**", ["a/b", "a/b/w.txt", "a/up", "a/z.py"]),
        ("*/b/w.txt", ["a/b/w.txt"]),
        ("*/", ["a"]),
        ("[w-y].p?", ["x.py"]),
        ("none/*", []),
    ],
)
def test_glob(guest, work, tree, pattern, expected):
    assert tree(guest.files.glob(f"{work}/{pattern}")) == expected


def test_times_and_modes_can_be_set(guest, work):
    guest.files.mkdir(f"{work}/d", mode=0o1777)
    guest.files.set_times(f"{work}/d", mtime_ns=1_500_000_000_123_456_789, atime_ns=5)
    info = guest.files.stat(f"{work}/d")
    assert (info.mode, info.mtime_ns, info.atime_ns) == (0o1777, 1_500_000_000_123_456_789, 5)


def test_removing_a_tree_follows_no_link_and_refuses_slips(guest, work, tree):
    for slip in (f"{work}/a/..", f"{work}/."):
        with pytest.raises(OSError, match="Refusing"):
            guest.files.remove(slip, recursive=True)
    guest.files.remove(f"{work}/a", recursive=True)
    guest.files.remove(f"{work}/a", missing_ok=True)
    assert tree(guest.files.list(work)) == [".h", ".y.py", "x.py"]


def test_a_tree_can_be_copied_but_not_into_itself(guest, work, tree):
    guest.files.copy(f"{work}/a", f"{work}/c")
    assert tree(guest.files.list(f"{work}/c", depth=None)) == ["c/b", "c/b/w.txt", "c/up", "c/z.py"]
    with pytest.raises(OSError, match="into itself"):
        guest.files.copy(f"{work}/a", f"{work}/a/b/c")
