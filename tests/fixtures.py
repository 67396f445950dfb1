"""Fixtures that stand on `address` and `work`, which each suite's conftest provides."""

import os
import resource
import signal
import tempfile
from pathlib import Path

import pytest

import vsock_rpc
from keelvm_build import buildkit
from keelvm_build.architectures import HOST
from tests.support import Cutter

# A shell ignores SIGINT in what it starts in the background, and our children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
_most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (min(_most, 8192), _most))
# The default image takes minutes to build, and few tests need its tools.
os.environ["KEELVM_IMAGE"] = "minimal"


@pytest.fixture
def sockets():
    """A folder whose path is short enough to bind in."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def guest(address):
    with vsock_rpc.connect(address) as guest:
        yield guest


@pytest.fixture
def cutter(address, sockets):
    with Cutter(address, sockets / "cutter") as cutter:
        yield cutter


@pytest.fixture
def shaky(cutter):
    """A client whose connections go through `cutter`."""
    with vsock_rpc.connect(cutter.address) as guest:
        yield guest
        cutter.budget = None


@pytest.fixture(scope="session")
def compiled_buildkit():
    """Its folder in the real cache. As a fixture, since no test's timeout applies."""
    return buildkit.harness(HOST).parent


@pytest.fixture
def reader(compiled_buildkit, monkeypatch):
    """For a test that reads a Dockerfile or a compose file, whichever cache it has."""
    monkeypatch.setattr(buildkit, "_compiled", lambda arch: compiled_buildkit)
