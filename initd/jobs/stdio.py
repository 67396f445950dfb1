"""Our ends of a job's standard streams: pipes, or a terminal."""

import errno
import fcntl
import os
import select
import struct
import termios
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import trio

from vsock_rpc.wire.errors import InvalidArgument, os_error
from vsock_rpc.wire.frames import Kind
from vsock_rpc.wire.jobs import Command

from .. import threads
from ..linux.accounts import Account

_IUTF8 = 0o40000
_PIPE_SIZE = 64 << 10
_BUSY_PIPE_SIZE = 1 << 20
# A terminal cannot be asked its capacity, but holds far less than this.
_TERMINAL_CAPACITY = 1 << 20


class Stdio:
    def __init__(self, command: Command) -> None:
        self.tty = command.tty  # Its first size.
        self._piped_input = command.stdin
        self._input: int | None = None
        self._slave: int | None = None
        self._mid_line = False
        self.outputs: dict[int, Kind] = {}  # Those not yet at their end.
        self.ready = select.epoll()  # Readable when any of them is, so one task serves all.

    @contextmanager
    def open(self, account: Account) -> Iterator[list[int] | bytes]:
        """Yield the child's ends, in the form that `posix_spawn` takes."""
        with ExitStack() as theirs:
            if self.tty:
                yield self._open_terminal(account, *self.tty)
                return
            if self._piped_input:
                stdin, self._input = os.pipe()
                os.set_blocking(self._input, False)
            else:
                stdin = os.open(os.devnull, os.O_RDONLY)
            theirs.callback(os.close, stdin)
            ends = [stdin]
            for kind in (Kind.DATA, Kind.STDERR):
                ours, end = os.pipe()
                theirs.callback(os.close, end)
                ends.append(end)
                self._add_output(ours, kind)
            if account.uid != os.geteuid() == 0:  # Or it could not open /dev/stdout.
                for end in ends if self._piped_input else ends[1:]:
                    os.fchown(end, account.uid, account.gid)
            yield ends

    def _open_terminal(self, account: Account, rows: int, columns: int) -> bytes:
        # Holding the slave keeps the master from reading as hung up while the command runs.
        master, self._slave = os.openpty()
        self._add_output(master, Kind.DATA)
        self._input = os.dup(master)
        self.resize(rows, columns)
        modes = termios.tcgetattr(master)
        modes[0] |= _IUTF8
        termios.tcsetattr(master, termios.TCSANOW, modes)
        if account.uid != os.geteuid() == 0:
            os.fchown(self._slave, account.uid, -1)
        return os.fsencode(os.ttyname(self._slave))

    def _add_output(self, fd: int, kind: Kind) -> None:
        self.outputs[fd] = kind
        os.set_blocking(fd, False)
        self.ready.register(fd, select.EPOLLIN)

    @property
    def takes_input(self) -> bool:
        return self._input is not None

    def capacities(self) -> dict[int, int]:
        """For each output that may have data, the most that it can hold."""
        if self.tty:
            return dict.fromkeys(self.outputs, _TERMINAL_CAPACITY)
        ready = [fd for fd, events in self.ready.poll(0, 2) if events & select.EPOLLIN]
        return {fd: fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ) for fd in ready}

    def read(self, fd: int, size: int) -> bytes:
        """What is there now. At its end, the stream leaves `outputs`."""
        try:
            data = os.read(fd, size)
        except BlockingIOError:
            return b""
        except OSError as error:
            if error.errno != errno.EIO:  # How a terminal says that its last user has left.
                raise
            data = b""
        if self.tty and data:
            with suppress(OSError):  # A terminal gives only 4 KiB to a read.
                while len(data) < min(size, _PIPE_SIZE) and (more := os.read(fd, size - len(data))):
                    data += more
        if len(data) == _PIPE_SIZE and not self.tty:
            with suppress(OSError):  # The job filled its pipe, so take more in each read.
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _BUSY_PIPE_SIZE)
        if not data:
            del self.outputs[fd]
            self.ready.unregister(fd)
            os.close(fd)
        return data

    async def write(self, data: bytes | memoryview, check_alive: Callable[[], None]) -> int:
        """Write some of `data`, and return how much. `check_alive` is called while that waits."""
        while self._input is not None:
            try:
                count = os.write(self._input, data)
            except BlockingIOError:
                await self._wait_writable()
                check_alive()
            except OSError:
                break
            else:
                self._mid_line = data[count - 1] not in b"\r\n"
                return count
        raise os_error(errno.EPIPE, "stdin", None, "the job's stdin is closed")

    async def _wait_writable(self) -> None:
        await threads.to_loop()
        if self._input is not None:
            with trio.move_on_after(1), suppress(trio.ClosedResourceError):
                await trio.lowlevel.wait_writable(self._input)

    async def end_input(self, check_alive: Callable[[], None]) -> None:
        await threads.to_loop()
        if not self.tty:
            self._close_input()
        elif self._input is not None:
            key = termios.tcgetattr(self._input)[6][termios.VEOF]
            # In the middle of a line, the first end-of-file key only hands the line over.
            for _ in range(2 if self._mid_line else 1):
                await self.write(key, check_alive)
            self._mid_line = False

    def resize(self, rows: int, columns: int) -> None:
        if not self.tty:
            raise InvalidArgument("the job has no terminal")
        if self._input is not None:
            fcntl.ioctl(self._input, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def command_ended(self) -> None:
        self._close_input()
        if self._slave is not None:
            os.close(self._slave)
            self._slave = None

    def close(self) -> None:
        self.command_ended()
        while self.outputs:
            os.close(self.outputs.popitem()[0])
        self.ready.close()

    def _close_input(self) -> None:
        if self._input is not None:
            if threads.on_loop():  # A call thread closes only what no task has seen.
                trio.lowlevel.notify_closing(self._input)
            os.close(self._input)
            self._input = None
