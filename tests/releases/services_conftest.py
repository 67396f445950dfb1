"""The conftest.py of a release's service tests, when test_services.py runs them."""

import os

import pytest

import vsock_rpc
from tests.conftest import cutter, guest, shaky, sockets, work  # noqa: F401


@pytest.fixture(scope="session")
def address():
    assert vsock_rpc.__file__.startswith(os.environ["CLIENT_ROOT"] + "/")
    return os.environ["GUEST_ADDRESS"]
