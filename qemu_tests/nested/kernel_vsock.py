"""Run by test_nested.py, and only in its outer guest, since it opens AF_VSOCK."""

import os

import pytest

from qemu_tests import manual

pytestmark = pytest.mark.skipif("KEELVM_TEST_GUEST" not in os.environ, reason="not in our guest")


def test_a_plain_qemu_is_reached_by_its_cid(embedded, commands):
    with manual.vmm(commands("QEMU"), embedded):
        manual.drive("vsock:42", embedded)
