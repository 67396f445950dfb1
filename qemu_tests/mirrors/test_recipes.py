"""Each recipe of the manual as it stands, on the default image."""

import subprocess
import sys

import pytest

from keelvm import Sandbox
from keelvm_build.images import bases, making
from qemu_tests import manual
from qemu_tests.mirrors import server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TEST = """import unittest, answer
class Test(unittest.TestCase):
    def test(self): self.assertEqual(answer.VALUE, 42)
"""
PATCH = "--- a/answer.py\n+++ b/answer.py\n@@ -1 +1 @@\n-VALUE = 0\n+VALUE = {}\n"


@pytest.fixture(scope="module", autouse=True)
def default_image():
    making.base_image(bases.DEFAULT)  # Here, since no test's timeout applies.
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("KEELVM_IMAGE")
        yield


@pytest.fixture
def run(tmp_path):
    for folder in ("repo", "patches"):
        (tmp_path / folder).mkdir()
    (tmp_path / "repo/answer.py").write_text("VALUE = 0\n")
    (tmp_path / "repo/test_answer.py").write_text(TEST)
    subprocess.run(["git", "init", "--quiet", tmp_path / "repo"], check=True)
    for value in (41, 42):
        (tmp_path / f"patches/{value}.diff").write_text(PATCH.format(value))

    def run(heading, *program, edit=lambda script: script):
        (tmp_path / "recipe").write_text(edit(manual.block(heading, "recipes.md")))
        options = {"cwd": tmp_path, "env": manual.environment(), "stdin": subprocess.DEVNULL}
        printed = subprocess.check_output([*program, "recipe"], text=True, **options)
        return printed.splitlines()

    return run


def test_install_once(run, tmp_path_factory):
    def to_the_mirror(script):
        return script.replace('["*"]', repr([f"*{mirror.route}"]))

    with server.serve(tmp_path_factory.mktemp("mirror")) as mirror:
        assert run("Install once, and start from that", sys.executable, edit=to_the_mirror) == [
            "ready"
        ]
    Sandbox.remove_snapshot("with-requests")


def test_patches(run):
    printed = run("Try patches, and roll back", sys.executable)
    assert printed == ["41.diff False", "42.diff True", "[False, True]"]


def test_a_dev_server(run):
    assert run("A dev server on your folder", "sh", "-e")[-1] == "hello from the host"


def test_ssh(run):
    assert run("ssh, scp and an editor", "sh", "-e") == ["true"]


def test_threads_and_processes(run):
    assert run("Threads and processes", sys.executable) == ["[1, 4, 9]", "[16, 25]"]
