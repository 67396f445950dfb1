"""A pytest plugin: a test that needs a program which this host lacks is skipped, by that name."""

import re
import shutil
import subprocess

import pytest

# As `make test` installs them on Debian. keelvm's own programs are not meant: it fetches those.
PROGRAMS = {
    "apt-config",
    "bsdtar",
    "chromium",
    "curl",
    "dpkg",
    "dpkg-deb",
    "gcc",
    "git",
    "gpg",
    "ip",
}
PROGRAMS |= {"mksquashfs", "npm", "qemu-img", "qemu-system-x86_64", "rsync", "scp", "skopeo", "ssh"}
PROGRAMS |= {"debugfs", "dumpe2fs", "e2fsck", "mke2fs", "strace", "umoci", "unsquashfs", "zstd"}


def lacking():
    found = (
        shutil.which(name) or shutil.which(name, path="/usr/sbin") for name in sorted(PROGRAMS)
    )
    return [name for name, path in zip(sorted(PROGRAMS), found, strict=True) if not path]


def pytest_report_header():
    if names := lacking():
        return f"this host lacks {', '.join(names)}, so the tests that need them do not run"
    return None


def _skipping():
    try:
        return (yield)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        is_shells = getattr(error, "returncode", 127) == 127
        said = str(getattr(error, "filename", None) or getattr(error, "cmd", ""))
        if is_shells and (names := set(re.findall(r"[\w-]+", said)) & set(lacking())):
            pytest.skip(f"this host lacks {min(names)}")
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from _skipping())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from _skipping())
