"""An ordinary user, in a root that has only Python and its libraries.

It is a chroot, which also denies that user namespaces.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from keelvm_build import debian
from keelvm_build.images import bases, making
from qemu_tests.mirrors.server import busybox_layout
from tests import images

ROOT = Path(__file__).parent.parent
USER = 54321
# The mounts end with their namespace.
ENTER = f"""
import os, subprocess, sys
root, *command = sys.argv[1:]
for path in ("/proc", "/dev/null", "/dev/urandom"):
    subprocess.run(["mount", "--rbind", path, root + path], check=True)
os.chroot(root)
os.chdir("/home/keelvm")
os.setgroups([]), os.setgid({USER}), os.setuid({USER})
os.execv(command[0], command)
"""
UNSHARE = "import ctypes, os; print(ctypes.CDLL(None).unshare(os.CLONE_NEWUSER))"
FORK = """
from keelvm import Sandbox
with Sandbox.start() as box:
    box.run("echo kept > /note", check=True)
    with box.fork()[0] as copy:
        print(copy.files.read_text("/note"), end="")
"""

pytestmark = [
    pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a chroot"),
    pytest.mark.timeout(5400),
]


def make_root(root):
    def is_kept(path):
        return path.startswith(("usr/bin/python3", "usr/lib/", "usr/lib64/", "usr/share/python-w"))

    follows = ("python", "lib", "zlib")
    wanted = debian.read_index().closure(["python3-venv"], lambda name: name.startswith(follows))
    debian.extract(wanted, root, is_kept)
    for name in ("lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("proc", "dev", "tmp", "home/shared", "home/closed"):
        (root / name).mkdir(parents=True)
    for name in ("null", "urandom"):
        (root / "dev" / name).touch()
    # How this machine reaches the servers of packages.
    for name in ("resolv.conf", "hosts", "pip.conf", "ssl/certs/ca-certificates.crt"):
        (root / "etc" / name).parent.mkdir(parents=True, exist_ok=True)
        if Path("/etc", name).exists():
            shutil.copyfile(Path("/etc", name), root / "etc" / name)
    shutil.copytree(ROOT, root / "home/keelvm", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    root.chmod(0o755)
    (root / "tmp").chmod(0o1777)


@pytest.mark.parametrize(
    "image",
    [pytest.param("given", marks=pytest.mark.slow), pytest.param("built", marks=pytest.mark.huge)],
)
def test_it_installs_and_runs_with_mounts_forks_and_pulls(image, tmp_path):
    passed = ("_PROXY", "PIP_INDEX_URL", "KEELVM_DEBIAN_MIRROR")
    env = {name: value for name, value in os.environ.items() if name.upper().endswith(passed)}
    env |= {"HOME": "/home", "PATH": os.environ["PATH"], "PIP_CONSTRAINT": "requirements.lock"}

    def run(*command):
        enter = ["unshare", "--mount", "--propagation=private", sys.executable, "-c", ENTER, root]
        return subprocess.check_output([*enter, *command], env=env, text=True)

    def keelvm(*words):
        return run("/home/venv/bin/keelvm", *words)

    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        make_root(root := Path(name))
        if image == "given":  # A guest takes a quarter of an hour to build it.
            built = making.base_image(bases.DEFAULT).parent
            shutil.copytree(built, root / "home/.cache/keelvm" / built.name)
        (root / "home/shared/in").write_text("from the host\n")
        subprocess.run(["chown", "-R", f"{USER}:{USER}", root / "home"], check=True)
        assert run("/usr/bin/python3", "-c", UNSHARE) == "-1\n"
        run("/usr/bin/python3", "-m", "venv", "/home/venv")

        run("/home/venv/bin/pip", "install", "--quiet", ".")
        assert keelvm("run", "--", "python3", "-V").startswith("Python 3.13.")

        script = """
            cat /w/in; mkdir /w/d; echo first > /w/f; echo out > /w/f; mv /w/f /w/d/out
            ln -s d /w/link; chmod 700 /w/d; ! touch /r/new; dpkg --audit; sudo -u user sudo id -u
        """
        mounts = ["-v", "/home/shared:/w:rw", "-v", "/home/closed:/r"]
        assert keelvm("run", *mounts, "--", "sh", "-ec", script) == "from the host\n0\n"
        assert (root / "home/shared/link/out").read_text() == "out\n"
        assert os.listdir(root / "home/closed") == []
        assert run("/home/venv/bin/python", "-P", "-c", FORK) == "kept\n"
        with images.registry(images.registry_program(), tmp_path) as address:
            images.push(busybox_layout(tmp_path), reference := f"{address}/team/app:1")
            assert keelvm("run", "--image", reference, "--", "sh", "-c", "echo up") == "up\n"
        found = {key: row["detail"] for key, row in json.loads(keelvm("doctor", "--json")).items()}
        assert "confined by landlock" in found["mounts"]
        assert all("keelvm's own" in found[key] for key in ("QEMU", "skopeo", "mke2fs"))
