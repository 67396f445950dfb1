"""keelvm outside its checkout, and as an ordinary user even where the tests run as root."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from keelvm_build import debian, ext4, runtime
from keelvm_build.images import making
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


@pytest.mark.parametrize("make", [make_wheel, make_repository])
def test_an_installed_keelvm_builds_and_runs(make):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        subprocess.run(["/usr/bin/python3", "-m", "venv", folder / "venv"], check=True)
        pip = [folder / "venv/bin/pip", "install", "--quiet", "--no-cache-dir"]
        subprocess.run([*pip, "-c", ROOT / "requirements.lock", make(folder)], check=True)
        # What takes minutes to fetch is handed over. The runtime is built from what was installed.
        parts = [kernel.debian_kernel().elf, making.default_image(), runtime.toolkit() / "usr"]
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

        keelvm("run", "--", "true")
        keelvm("build", "image", "saved.tar", "-o", "image")
        keelvm("build", "rootfs", "--from", "saved.tar", "-o", "root")
        assert b"---------- 5/0" in images.tool("unsquashfs", "-lln", folder / "image")
        assert b"User: 5" in b" ".join(ext4.query(folder / "root", "stat /etc/shadow").split())
