import subprocess
import sys

import pytest


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "parts",
    [
        pytest.param("mixed interruptions parsers", marks=pytest.mark.slow),
        pytest.param("boots layered races misbehaving", marks=pytest.mark.huge),
    ],
)
def test_the_short_soak_finds_no_fault(busybox_image, pytestconfig, parts):
    words = [sys.executable, "-m", "qemu_tests.soak", "--short", *parts.split()]
    subprocess.run(words, cwd=pytestconfig.rootpath, check=True)
