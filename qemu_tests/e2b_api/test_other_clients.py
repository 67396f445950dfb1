"""The npm SDK, and the old Python SDK that OpenAI's Agents SDK pins."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from keelvm_build import cache
from qemu_tests.e2b_api.support import serving

pytestmark = [pytest.mark.huge, pytest.mark.timeout(900)]

NPM, OLD = "e2b@2.52.0", "e2b==2.31.0"
OLD_PROGRAM = """
import e2b
from e2b import Sandbox, Template, wait_for_port
start = "python3 -m http.server --bind 127.0.0.1 8000"
Template.build(Template().from_image("minimal").set_start_cmd(start, wait_for_port(8000)), "old")
network = {"deny_out": [e2b.ALL_TRAFFIC]}
with Sandbox.create("old", network=network, request_timeout=240) as box:
    box.files.write("a", "text")
    assert box.commands.run("curl -s localhost:8000/a").stdout == box.files.read("a") == "text"
    assert [entry.name for entry in box.files.list(".") if entry.name == "a"] == ["a"]
    assert box.commands.run("sleep 999", background=True).kill()
    box.pause(request_timeout=240)
    assert box.connect(request_timeout=240).get_info().state == "running"
    assert box.sandbox_id in [info.sandbox_id for info in Sandbox.list().next_items()]
assert not box.is_running()
print("done")
"""


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


@pytest.fixture(scope="module")
def packages():
    def install(into):
        npm = ["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefix", into]
        subprocess.run([*npm, NPM], check=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", into / "python"]
        subprocess.run([*pip, OLD], check=True)

    return cache.entry("other_SDKs", [NPM, OLD, sys.version], install)


def test_npm(packages, server, tmp_path):
    (tmp_path / "node_modules").symlink_to(packages / "node_modules")
    program = shutil.copy(Path(__file__).with_name("client.mjs"), tmp_path)
    assert subprocess.check_output(["node", program]) == b"done\n"


def test_old_python(packages, server):
    env = os.environ | {"PYTHONPATH": str(packages / "python")}
    assert subprocess.check_output([sys.executable, "-Sc", OLD_PROGRAM], env=env) == b"done\n"
