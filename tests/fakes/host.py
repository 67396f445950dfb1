"""A host on which `Sandbox` works as ever, with real supervisors, but builds and boots nothing."""

import errno
import os
import socket
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

from keelvm import Sandbox
from keelvm.start import plan, spawning
from keelvm.vmm import choice
from keelvm.vmm.machine import INITRAMFS, KERNEL
from keelvm_build import store
from keelvm_build.images import making
from tests.fakes import steps

ROOT = Path(__file__).parents[2]


@contextmanager
def forkserver():
    """Yields a replacement for `spawning.get_ready`."""
    server = spawning.Server([sys.executable, "-m", "tests.fakes.forkserver"], str(ROOT))
    yield lambda: server


class FakeHost:
    """`on_step(name, pid)` is called before each step of a supervisor's driver or guest.

    It runs in a thread of its own, and the step waits for it. An OSError fails the step.
    """

    def __init__(self, home):
        self.home = home
        self.steps = []
        self.pids = set()
        self.on_step = lambda name, pid: None

    def fail(self, step, skip=0, always=False):
        """Fail the step, once or always, after letting it pass `skip` times."""
        left = [skip]

        def on_step(name, pid):
            if name == step:
                left[0] -= 1
                if left[0] == -1 or (always and left[0] < 0):
                    raise OSError(errno.EIO, "as the test asked")

        self.on_step = on_step

    @contextmanager
    def holding(self, step):
        """The step waits for the end of the block. Yields an event that says it is waiting."""
        reached, released = threading.Event(), threading.Event()

        def on_step(name, pid):
            if name == step:
                reached.set()
                released.wait()

        self.on_step = on_step
        try:
            yield reached
        finally:
            released.set()

    def serve(self, listener):
        with suppress(OSError):
            while True:
                sock = listener.accept()[0]
                threading.Thread(target=self._answer, args=[sock], daemon=True).start()

    def _answer(self, sock):
        with sock, suppress(OSError, ValueError):  # The supervisor has been killed.
            pid, name = sock.recv(4096).decode().split(" ", 1)
            self.steps.append(name)
            self.pids.add(int(pid))
            try:
                self.on_step(name, int(pid))
            except OSError as error:
                sock.send(b"%d" % error.errno)


@contextmanager
def fake_host(spawn):
    with ExitStack() as stack:
        # Memory, where there is some: a lifecycle's fsyncs would take most of the time.
        place = "/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp"
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=place)))
        host = FakeHost(folder / "home")
        listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listener.bind(str(folder / "steps"))
        listener.listen(socket.SOMAXCONN)
        stack.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=host.serve, args=[listener], daemon=True).start()
        for name in (KERNEL, INITRAMFS, "image"):
            (folder / name).write_text(name)

        def boot_files(kernel):
            return {name: store.add(folder / name) for name in (KERNEL, INITRAMFS)}

        env = {"KEELVM_HOME": str(host.home), steps.ADDRESS: str(folder / "steps")}
        env["KEELVM_CACHE"] = str(folder / "cache")
        for patch in (
            mock.patch.dict(os.environ, env),
            mock.patch.object(spawning, "get_ready", spawn),
            mock.patch.object(plan, "_boot_files", boot_files),
            mock.patch.object(making, "base_image", return_value=folder / "image"),
            mock.patch.object(choice, "choose", return_value=choice.Choice("qemu", "1.0.0", "tcg")),
        ):
            stack.enter_context(patch)
        try:
            yield host
        finally:
            host.on_step = lambda name, pid: None
            for info in Sandbox.list():
                if info.address:
                    Sandbox.connect(info.name, stopped_ok=True).remove()
