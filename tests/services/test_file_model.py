"""Random file calls through the RPC, against the same calls through `os`."""

import itertools
import os
import shutil
import stat

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

# No "..", and only relative links, so that neither side can leave its folder.
paths = st.lists(st.sampled_from(["a", "b", "\udcff"]), min_size=1, max_size=2).map("/".join)
data = st.binary(max_size=8)
steps = st.one_of(
    st.tuples(st.sampled_from(["write", "append"]), paths, data),
    st.tuples(st.sampled_from(["mkdir", "read", "stat", "list", "remove", "rmtree"]), paths),
    st.tuples(st.sampled_from(["rename", "symlink"]), paths, paths),
    st.tuples(st.just("chmod"), paths, st.sampled_from([0o700, 0o755, 0o1777])),
)


class Model:
    def __init__(self, top):
        self.at = lambda path: f"{top}/{path}"

    def write(self, path, data, mode="wb"):
        with open(self.at(path), mode) as file:
            file.write(data)

    def append(self, path, data):
        self.write(path, data, "ab")

    def read(self, path):
        with open(self.at(path), "rb") as file:
            return file.read()

    def mkdir(self, path):
        os.mkdir(self.at(path))

    def stat(self, path):
        status = os.stat(self.at(path))
        return stat.S_IMODE(status.st_mode), stat.S_ISREG(status.st_mode) and status.st_size

    def list(self, path):
        return sorted(os.listdir(self.at(path)))

    def remove(self, path, remove_folder=os.rmdir):
        is_folder = stat.S_ISDIR(os.lstat(self.at(path)).st_mode)
        (remove_folder if is_folder else os.unlink)(self.at(path))

    def rmtree(self, path):
        self.remove(path, shutil.rmtree)

    def rename(self, path, to):
        os.rename(self.at(path), self.at(to))

    def symlink(self, path, target):
        os.symlink(target, self.at(path))

    def chmod(self, path, mode):
        os.chmod(self.at(path), mode)


def through_rpc(files, top):
    def at(path):
        return f"{top}/{path}"

    def describe(info):
        return info.mode, info.type == "file" and info.size

    return {
        "write": lambda path, data: files.write(at(path), data, parents=False, sync=False),
        "append": lambda path, data: files.write(at(path), data, parents=False, append=True),
        "read": lambda path: files.read(at(path)),
        "mkdir": lambda path: files.mkdir(at(path), parents=False, exist_ok=False),
        "stat": lambda path: describe(files.stat(at(path))),
        "list": lambda path: sorted(entry.name for entry in files.list(at(path))),
        "remove": lambda path: files.remove(at(path)),
        "rmtree": lambda path: files.remove(at(path), recursive=True),
        "rename": lambda path, to: files.rename(at(path), at(to)),
        "symlink": lambda path, target: files.symlink(target, at(path)),
        "chmod": lambda path, mode: files.chmod(at(path), mode),
    }


def attempt(function, args):
    try:
        return function(*args)
    except OSError as error:
        return type(error), error.errno


def test_results_and_errnos_match_os(guest, work, tmp_path):
    numbers = itertools.count()
    examples = 25 if "init" in guest.info().capabilities else 200

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(steps, min_size=15, max_size=40))
    def check(script):
        number = next(numbers)
        (tmp_path / str(number)).mkdir()
        guest.files.mkdir(f"{work}/{number}")
        model, calls = Model(tmp_path / str(number)), through_rpc(guest.files, f"{work}/{number}")
        for name, *args in [*script, ("list", "")]:
            assert attempt(calls[name], args) == attempt(getattr(model, name), args), (name, args)

    umask = os.umask(0o022)
    try:
        check()
    finally:
        os.umask(umask)
