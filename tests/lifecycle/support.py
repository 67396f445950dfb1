"""Helpers for tests on the fake driver."""

from contextlib import suppress

from keelvm import NoSuchSandbox, Sandbox, SandboxError
from keelvm.home import folders
from tests.support import eventually

SMALL = {"disk_size": "256M", "warm": False}
BOTH = {"disk", "memory"}

_FIXTURES = {"sandboxes/.lock", "sandboxes/.marks"}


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


def catch_up(name, rule):
    """Return once the supervisor has acted on the signals and requests of callers that have left.

    Adding a rule that the sandbox has already changes nothing, and waits behind those.
    """

    def answered():
        try:
            with Sandbox.connect(name, stopped_ok=True) as box:
                box.allow(rule)
        except SandboxError as error:
            return isinstance(error, NoSuchSandbox)
        return True

    eventually(answered)


def settle():
    """Wait for what a supervisor goes on doing after its caller has left. Returns the states."""

    def settled():
        found = states()
        is_saving = any(folder.is_saving() for folder in folders.every())
        return not is_saving and {"starting", "stopping"}.isdisjoint(found.values()) and [found]

    return eventually(settled)[0]


def leftovers(home):
    """What is in KEELVM_HOME, and belongs to no sandbox or snapshot that is listed."""
    owned = {f"sandboxes/{name}" for name in states()}
    owned |= {f"sandboxes/.marks/{name}" for name in states()}
    owned |= {f"snapshots/{info.name}" for info in Sandbox.list_snapshots()}
    found = [*home.glob("sandboxes/*"), *home.glob("sandboxes/.marks/*"), *home.glob("snapshots/*")]
    found += [*home.glob("sandboxes/*/.draft*")]
    return {str(path.relative_to(home)) for path in found} - owned - _FIXTURES


def assert_no_leftovers(home):
    with suppress(AssertionError):  # A supervisor or a sweep's thread may still be deleting.
        eventually(lambda: not leftovers(home), timeout=10)
    assert not (found := leftovers(home)), found
