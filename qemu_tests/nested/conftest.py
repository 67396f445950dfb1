import os
from pathlib import Path

import pytest

from keelvm_build.host import sparse
from qemu_tests import manual

# What the manual's commands lack for a kernel that needs an initramfs.
WITH_INITRAMFS = {
    "-kernel vmlinux": "-kernel vmlinux -initrd initramfs",
    '"boot_args"': '"initrd_path": "initramfs", "boot_args"',
    "cp vmlinux": "cp initramfs vmlinux",
}


@pytest.fixture
def embedded(tmp_path):
    """A folder as the build commands of docs/embedding.md leave it."""
    for file in Path(os.environ["KEELVM_TEST_EMBEDDED"]).iterdir():
        if file.is_file():
            sparse.copy(file, tmp_path / file.name)
    return tmp_path


@pytest.fixture
def commands(embedded):
    """Like `manual.block`, for the files in `embedded`."""

    def block(*where):
        script = manual.block(*where)
        if (embedded / "initramfs").exists():
            for old, new in WITH_INITRAMFS.items():
                script = script.replace(old, new)
        return script

    return block
