"""Joining our own standard streams and terminal to a job."""

import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from vsock_rpc import Chunk, GuestError, Job

from .output import say, write

_DETACH = b"\x10\x11"  # Ctrl-P, Ctrl-Q.
# A lone Ctrl-P goes through after this long, since shells and editors use it.
_DETACH_WINDOW = 1.0
_ENTER_SCREEN, _LEAVE_SCREEN = b"\x1b[?1049h", b"\x1b[?1049l"
# The cursor shown, no colours, plain cursor keys, and no mouse reports.
_PLAIN_MODES = b"\x1b[?25h\x1b[0m\x1b[?1l\x1b[?1000l\x1b[?1002l\x1b[?1003l"


def size() -> tuple[int, int]:
    for fd in (0, 1, 2):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(fd)
            if rows and columns:
                return rows, columns
    return 24, 80


def redraw(job: Job) -> None:
    """Only a change of size makes a full-screen program draw itself again."""
    rows, columns = size()
    job.resize(rows, columns + 1)
    job.resize(rows, columns)


def copy_out(chunks: Iterable[Chunk]) -> None:
    for chunk in chunks:
        if chunk.missed:
            say(f"{chunk.missed} bytes of older output are no longer kept")
        write(1 if chunk.stream == "stdout" else 2, chunk.data)


class _Detached(BaseException):
    pass


def join(job: Job, *, stdin: bool, terminal: bool, detachable: bool) -> bool:
    """Copy until the job ends. Returns False if the user has detached from it instead."""
    raw = stdin and terminal and os.isatty(0)
    try:
        with ExitStack() as stack:
            if raw:
                stack.enter_context(_raw_mode())
            if terminal:
                stack.enter_context(_handling(signal.SIGWINCH, lambda: _start(_resize, job)))
            if stdin:
                # A signal is what gets the main thread out of a wait or a blocked write.
                stack.enter_context(_handling(signal.SIGUSR1, _raise_detached))
                _start(_copy_in, job, raw and detachable)
            chunks: Iterable[Chunk] = job.chunks()
            if terminal and os.isatty(1):
                chunks = stack.enter_context(_screen_restored(chunks))
            copy_out(chunks)
    except _Detached:
        return False
    return True


def _start(function: Callable[..., None], *args: object) -> None:
    def run() -> None:
        with suppress(OSError, GuestError):  # The job has ended, which the output will show.
            function(*args)

    threading.Thread(target=run, daemon=True).start()


def _resize(job: Job) -> None:
    sent = None
    while sent != (now := size()):  # Two of these may overtake each other.
        job.resize(*now)
        sent = now


def _raise_detached() -> None:
    raise _Detached


def _copy_in(job: Job, detachable: bool) -> None:
    while data := _read():
        while detachable and data.endswith(_DETACH[:1]) and (more := _read(_DETACH_WINDOW)):
            job.stdin.write(data[:-1])
            data = data[-1:] + more
        if detachable and _DETACH in data:
            job.stdin.write(data.partition(_DETACH)[0])
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
            return
        job.stdin.write(data)
    job.stdin.close()


def _read(timeout: float | None = None) -> bytes:
    try:
        return os.read(0, 1 << 20) if select.select([0], [], [], timeout)[0] else b""
    except OSError:  # It is closed, or the terminal has gone.
        return b""


@contextmanager
def _raw_mode() -> Iterator[None]:
    saved = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSADRAIN)
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, saved)


@contextmanager
def _screen_restored(chunks: Iterable[Chunk]) -> Iterator[Iterable[Chunk]]:
    """A full-screen program that we leave, or that is killed, cannot tidy up after itself."""
    full_screen = False

    def watched() -> Iterator[Chunk]:
        nonlocal full_screen
        for chunk in chunks:
            entered, left = chunk.data.rfind(_ENTER_SCREEN), chunk.data.rfind(_LEAVE_SCREEN)
            full_screen = full_screen if entered == left else entered > left
            yield chunk

    try:
        yield watched()
    finally:
        if full_screen:
            with suppress(OSError):
                os.write(1, _LEAVE_SCREEN + _PLAIN_MODES)


@contextmanager
def _handling(number: int, handler: Callable[[], None]) -> Iterator[None]:
    signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_IGN)
