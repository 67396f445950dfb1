import os

import pytest

from keelvm_build.host import tools


@pytest.fixture
def baked(tmp_path):
    """A folder as the first commands of docs/embedding.md leave it."""
    for name in ("root.ext4", "vmlinux", "kernel-args"):
        tools.copy_sparse(f"{os.environ['KEELVM_TEST_BAKED']}/{name}", tmp_path / name)
    return tmp_path
