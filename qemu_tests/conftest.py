import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from keelvm import Sandbox
from keelvm_build.kernels import kernel
from qemu_tests.support import ARCH, busybox_image_file, make_harness
from tests import remote
from tests.fixtures import compiled_buildkit, cutter, guest, reader, shaky, sockets  # noqa: F401


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that use one VM go to one worker, and the other takes the rest meanwhile."""
    for item in items:
        if Path(__file__).parent in item.path.parents:
            common = {"shared", "privileged"} & set(item.fixturenames)
            group = min(common, default=item.path.stem)
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    # With a comma, a space and a length that QEMU's options and socket addresses cannot hold.
    path = tmp_path_factory.mktemp("home") / ("a home, " + "x" * 80)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KEELVM_HOME", str(path))
        yield path
        for info in Sandbox.list():
            Sandbox.connect(info.name, stopped_ok=True).remove()


@pytest.fixture(scope="session")
def tools_disk(tmp_path_factory):
    files = {"hello": "#!/bin/sh\necho hello from $0\n"}
    return make_harness(tmp_path_factory.mktemp("tools"), "tools", "/opt/tools", files)


@pytest.fixture(scope="session")
def busybox_image():
    return busybox_image_file()


@pytest.fixture(scope="session")
def tuned():
    """For `huge` tests only. As a fixture, since a test's own timeout is shorter than the build."""
    return kernel.find("tuned", ARCH).file


@pytest.fixture(scope="session")
def shared(home, tools_disk):
    """The one VM of all tests that can share one."""
    with Sandbox.start("shared", harnesses=[tools_disk]) as box:
        before = time.time()
        clock = before, int(box.run(["date", "+%s"]).stdout), time.time()
        yield SimpleNamespace(address=box.address, clock=clock)


@pytest.fixture(scope="session")
def privileged(home):
    """For tests that mount, or that look into PID 1. A module takes it as its `address`."""
    with Sandbox.start("privileged", privileged=True) as box:
        yield box.address


@pytest.fixture(scope="session")
def address(shared):
    """With KEELVM_TEST_REMOTE, the wire goes through a server."""
    if not os.environ.get("KEELVM_TEST_REMOTE"):
        yield shared.address
        return
    with remote.serving() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KEELVM_API_KEY", remote.KEY)
        with Sandbox.connect("shared", host=server.url) as box:
            yield box.address


@pytest.fixture
def work(guest):  # noqa: F811
    path = f"/work/{os.urandom(4).hex()}"
    guest.files.mkdir(path)
    return path
