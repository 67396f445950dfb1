"""Helpers for tests on the fake driver."""

from keelvm import Sandbox

SMALL = {"disk_size": "256M"}


def start(name=None, **options):
    return Sandbox.start(name, **(options if "snapshot" in options else SMALL | options))


def used(name=None, **options):
    """A sandbox with one file on its disk and one in its memory."""
    box = start(name, **options)
    box.files.write("/disk", "kept")
    box.files.write("/run/memory", "kept")
    return box


def contents(box):
    """Which of the two files of `used` are there."""
    found = set()
    for name, path in {"disk": "/disk", "memory": "/run/memory"}.items():
        try:
            assert box.files.read(path) == b"kept"
        except FileNotFoundError:
            continue
        found.add(name)
    return found


def states():
    return {info.name: info.state for info in Sandbox.list()}
