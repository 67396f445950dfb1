import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_short_soak_finds_no_fault(busybox_image, pytestconfig):
    words = [sys.executable, "-m", "qemu_tests.soak", "--short"]
    subprocess.run(words, cwd=pytestconfig.rootpath, check=True)
