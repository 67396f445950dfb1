"""keelvm outside its checkout, and as an ordinary user even where the tests run as root."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from keelvm_build import debian, ext4, runtime
from keelvm_build.images import bases, making
from keelvm_build.kernels import kernel
from tests import images
from tests.images import entry

ROOT = Path(__file__).parent.parent
NOBODY = 65534

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def make_wheel(folder):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(command, cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


def make_repository(folder):
    """Of the files as they are now, whether or not they are committed."""
    shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    for words in (["init"], ["add", "--force", "."], ["commit", "-m", "all"]):
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        subprocess.run([*git, *words], cwd=folder / "source", check=True, capture_output=True)
    return f"git+file://{folder}/source"


def install(folder, make):
    subprocess.run(["/usr/bin/python3", "-m", "venv", folder / "venv"], check=True)
    pip = [folder / "venv/bin/pip", "install", "--quiet", "--no-cache-dir"]
    subprocess.run([*pip, "-c", ROOT / "requirements.lock", make(folder)], check=True)


@pytest.mark.parametrize(
    "make", [make_wheel, pytest.param(make_repository, marks=pytest.mark.huge)]
)
def test_an_installed_keelvm_builds_and_runs(make):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        install(folder, make)
        # What takes minutes to fetch is handed over. The runtime is built from what was installed.
        parts = [
            kernel.debian_kernel().file,
            making.base_image(bases.MINIMAL),
            runtime.toolkit() / "usr",
        ]
        for part in (*parts, *debian.files("libc6")):
            shutil.copytree(part.parent, folder / "cache" / part.parent.name, symlinks=True)
        source = images.oci_layout(folder, [[entry("etc/shadow", b"x", mode=0, uid=5)]])
        images.tool("skopeo", "copy", source, f"oci-archive:{folder}/saved.tar")
        user = {}
        if os.geteuid() == 0:
            user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
            subprocess.run(["chown", "-R", f"{NOBODY}:{NOBODY}", folder], check=True)

        def keelvm(*args):
            env = {"PATH": "/usr/bin:/bin", "HOME": name, "KEELVM_CACHE": f"{name}/cache"}
            command = [folder / "venv/bin/keelvm", *args]
            subprocess.run(command, cwd=folder, env=env, check=True, **user)

        keelvm("run", "--image", "minimal", "--", "true")
        keelvm("build", "image", "saved.tar", "-o", "image")
        keelvm("build", "rootfs", "--from", "saved.tar", "-o", "root")
        assert b"---------- 5/0" in images.tool("unsquashfs", "-lln", folder / "image")
        assert b"User: 5" in b" ".join(ext4.query(folder / "root", "stat /etc/shadow").split())


SETUP = """
git init --quiet /repository
test -c /dev/null
head --bytes=16 <(cat /dev/urandom) > /random
echo done > /dev/stdout
sleep infinity &
"""
# The mounts end with the namespace, so the machine's own /etc stays as it is.
AS_NOBODY = f"""set -e
mount --bind "$1" /etc/subuid
mount --bind "$1" /etc/subgid
shift
exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups "$@"
"""


@pytest.fixture(scope="module")
def installed():
    """A folder with a keelvm that every user can run."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        install(folder, make_wheel)
        yield folder


def as_nobody(installed, ranges, *args):
    if os.geteuid():
        pytest.skip("only root can become another user")
    (installed / "ranges").write_text(ranges)
    (home := installed / "home").mkdir(0o700, exist_ok=True)
    os.chown(home, NOBODY, NOBODY)
    command = ["unshare", "--mount", "sh", "-c", AS_NOBODY, "sh", installed / "ranges"]
    env = {**os.environ, "PATH": "/usr/bin:/bin", "HOME": str(home), "TMPDIR": "/tmp"}
    env |= {"KEELVM_HOME": f"{home}/data", "KEELVM_CACHE": f"{home}/cache"}
    command += [installed / "venv/bin/keelvm", *args]
    return subprocess.run(command, cwd=home, env=env, capture_output=True, text=True)


@pytest.mark.xdist_group("installed")
@pytest.mark.parametrize("user", ["nobody", pytest.param("caller", marks=pytest.mark.huge)])
def test_a_set_up_script_has_devices_and_leaves_nothing_of_the_host(installed, user):
    (installed / "setup").write_text(SETUP)
    image = installed / ("home/image" if user == "nobody" else "image")
    args = ["build", "image", "--setup", installed / "setup", "-o", image]
    if user == "nobody":
        done = as_nobody(installed, "nobody:3000000:65536\n", *args)
    else:
        done = subprocess.run([installed / "venv/bin/keelvm", *args], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert len(images.tool("unsquashfs", "-cat", image, "random")) == 16
    assert images.tool("unsquashfs", "-cat", image, "repository/.git/HEAD").startswith(b"ref:")
    rows = images.tool("unsquashfs", "-lln", image, "dev", "proc", "sys").decode().splitlines()
    assert [row for row in rows if row[0] == "-" or re.search("root/(proc|sys)/", row)] == []
    assert [row[:14] for row in rows if row.endswith("/dev/null")] == ["crw-rw-rw- 0/0"]
    assert "/mmdebstrap." not in Path("/proc/self/mounts").read_text()


@pytest.mark.xdist_group("installed")
@pytest.mark.parametrize("ranges", ["", "nobody:3000000:1000\n"])
def test_a_user_without_enough_subordinate_ids_gets_a_vm_for_builds(installed, ranges):
    found = json.loads(as_nobody(installed, ranges, "doctor", "--json").stdout)["images"]
    assert "in a VM, since you have no user namespace" in found["detail"]
