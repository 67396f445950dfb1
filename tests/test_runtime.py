"""The guards around the guest's runtime: its stand-ins, and its patches to glibc."""

import shutil
import subprocess

import pytest

from keelvm_build import runtime
from keelvm_build.guest import stand_ins
from keelvm_build.guest.hollow import HollowError, module_getattr
from keelvm_build.host.tools import BuildError

USES = """
import logging as logs
from trio import Path

def later():
    trio.open_memory_channel(0)
    logs.getLogger("a").exception("b")
    trio.lowlevel.FdStream.send_all
    trio.lowlevel.wait_readable
"""


@pytest.mark.parametrize(
    "use",
    ["X()", "isinstance(1, X)", "issubclass(int, X)", "X.member", "X[int]", "class Y(X): pass"],
)
def test_a_hollow_name_fails_when_used(use):
    with pytest.raises(HollowError, match=r"ssl\.SSLContext is a hollow .*stand_ins\.py"):
        exec(use, {"X": module_getattr("ssl")("SSLContext")})


def test_the_built_runtime_has_such_names():
    script = f"import bundle; bundle.load({runtime.SERVICE!r}); import trio; trio.Path()"
    python = [runtime.folder() / runtime.LOADER, runtime.folder() / runtime.PYTHON]
    done = subprocess.run([*python, "-c", script], capture_output=True, text=True)
    assert "HollowError: trio._path.Path is a hollow stand-in" in done.stderr


def test_the_build_names_each_use_of_a_stand_in(tmp_path, monkeypatch):
    copies = [shutil.copytree(path, tmp_path / path.name) for path in runtime._package_folders()]
    monkeypatch.setattr(runtime, "_package_folders", lambda: copies)
    source = (tmp_path / "initd/tasks.py").read_text()
    (tmp_path / "initd/tasks.py").write_text(source + USES)
    with pytest.raises(BuildError) as caught:
        runtime._bundle_programs(tmp_path / "lib")
    end = source.count("\n")
    assert [line.split()[:2] for line in str(caught.value).splitlines()[1:]] == [
        [f"initd/tasks.py:{end + 3}:", "trio.Path"],
        [f"initd/tasks.py:{end + 6}:", "trio.open_memory_channel"],
        [f"initd/tasks.py:{end + 7}:", "logging.getLogger"],
        [f"initd/tasks.py:{end + 8}:", "trio.lowlevel.FdStream"],
    ]


@pytest.mark.parametrize(
    "addition",
    ['DEFERRED["initd.boot.init"].append("initd.moved")', '_FOR_TRIO["initd.moved"] = HOLLOW'],
)
def test_the_build_refuses_a_listed_module_that_is_not_imported(addition, tmp_path, monkeypatch):
    scripts = shutil.copytree(runtime._SCRIPTS, tmp_path / "scripts")
    monkeypatch.setattr(runtime, "_SCRIPTS", scripts)
    with open(scripts / "stand_ins.py", "a") as file:
        file.write(addition)
    with pytest.raises(BuildError, match=r"lists initd\.moved, which initd\.boot\.init does not"):
        runtime._bundle_programs(tmp_path / "lib")


@pytest.mark.parametrize("table", ["ALWAYS", "STAND_INS", "DEFERRED"])
def test_the_build_refuses_a_key_that_names_nothing(table, tmp_path, monkeypatch):
    monkeypatch.setitem(getattr(stand_ins, table), "initd.moved", "")
    with pytest.raises(BuildError, match=r"stand_ins\.py lists .*initd\.moved"):
        runtime._bundle_programs(tmp_path / "lib")


def test_each_patch_to_glibc_must_match(tmp_path):
    (binary := tmp_path / "ld.so").write_bytes(b"a\0/etc/ld.so.cache\0b")
    with pytest.raises(BuildError, match=r"cannot patch /etc/ld\.so\.preload out of ld\.so"):
        runtime._overwrite_paths(binary, [b"/etc/ld.so.cache", b"/etc/ld.so.preload"])
    runtime._overwrite_paths(binary, [b"/etc/ld.so.cache"])
    assert binary.read_bytes() == b"a\0/keelvm/________\0b"
