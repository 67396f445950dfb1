"""The blocking face. Each method is its async twin, run through the portal."""

from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from ..files.calls import AsyncFiles
from ..files.listings import AsyncWatch, FileEvent
from ..guest import PATIENCE, AsyncGuest, connect_async
from ..jobs.handle import AsyncJob, AsyncStdin
from ..streams import AsyncStream
from ..tunnels.forwards import AsyncForward
from ..tunnels.tunnel import AsyncTunnel
from . import portal

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


def blocking(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], T]:
    return wrapping(method, lambda result: result)


def wrapping(
    method: Callable[Concatenate[Any, P], Awaitable[T]], face: Callable[[T], U]
) -> Callable[Concatenate[Any, P], U]:
    """For a method whose result needs a blocking face too."""

    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> U:
        bound = getattr(self._inner, method.__name__)  # The inner object may be of a subclass.
        return face(portal.call(partial(bound, *args, **kwargs)))

    return call


def streaming(
    method: Callable[Concatenate[Any, P], AsyncStream[T]],
) -> Callable[Concatenate[Any, P], "Stream[T]"]:
    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Stream[T]:
        async def make() -> AsyncStream[T]:
            return method(self._inner, *args, **kwargs)

        return Stream(portal.call(make))

    return call


class Closing:
    """A face on something with `aclose`."""

    _inner: Any

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def close(self) -> None:
        portal.call(self._inner.aclose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        portal.call(partial(self._inner.__aexit__, *exc_info))


class Stream(Closing, Generic[T]):
    _inner: AsyncStream[T]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        # Items that have arrived are taken without a trip to the loop's thread.
        while True:
            ended = self._inner._ended
            try:
                return self._inner._items.popleft()
            except IndexError:
                if ended:
                    raise StopIteration from None
            portal.call(self._inner._fill)


class Watch(Stream[FileEvent]):
    poll = blocking(AsyncWatch.poll)


class Tunnel(Closing):
    send = blocking(AsyncTunnel.send)
    send_eof = blocking(AsyncTunnel.send_eof)
    receive = blocking(AsyncTunnel.receive)


class Forward(Closing):
    def __init__(self, inner: AsyncForward) -> None:
        super().__init__(inner)
        self.port = inner.port


class Stdin:
    def __init__(self, inner: AsyncStdin) -> None:
        self._inner = inner

    write = blocking(AsyncStdin.write)
    close = blocking(AsyncStdin.close)


class Job:
    """Made by `spawn` and `attach`."""

    def __init__(self, inner: AsyncJob) -> None:
        self._inner = inner
        self.id = inner.id
        self.pid = inner.pid
        self.stdin = Stdin(inner.stdin)

    def __repr__(self) -> str:
        return repr(self._inner)

    chunks = streaming(AsyncJob.chunks)
    lines = streaming(AsyncJob.lines)
    wait = blocking(AsyncJob.wait)
    info = blocking(AsyncJob.info)
    signal = blocking(AsyncJob.signal)
    kill = blocking(AsyncJob.kill)
    detach = blocking(AsyncJob.detach)
    resize = blocking(AsyncJob.resize)


class Files:
    """Calls act as the default job user, or as `user`. A relative path starts as a job does."""

    def __init__(self, inner: AsyncFiles) -> None:
        self._inner = inner

    stream = streaming(AsyncFiles.stream)
    read = blocking(AsyncFiles.read)
    read_text = blocking(AsyncFiles.read_text)
    write = blocking(AsyncFiles.write)
    upload = blocking(AsyncFiles.upload)
    download = blocking(AsyncFiles.download)
    stat = blocking(AsyncFiles.stat)
    exists = blocking(AsyncFiles.exists)
    list = streaming(AsyncFiles.list)
    glob = streaming(AsyncFiles.glob)
    watch = wrapping(AsyncFiles.watch, Watch)
    mkdir = blocking(AsyncFiles.mkdir)
    remove = blocking(AsyncFiles.remove)
    rename = blocking(AsyncFiles.rename)
    copy = blocking(AsyncFiles.copy)
    symlink = blocking(AsyncFiles.symlink)
    chmod = blocking(AsyncFiles.chmod)
    chown = blocking(AsyncFiles.chown)
    set_times = blocking(AsyncFiles.set_times)
    xattrs = blocking(AsyncFiles.xattrs)
    set_xattr = blocking(AsyncFiles.set_xattr)


class Guest(Closing):
    """Made by `connect`. Any number of threads may share it."""

    def __init__(self, inner: AsyncGuest) -> None:
        super().__init__(inner)
        self.address = inner.address
        self.files = Files(inner.files)

    run = blocking(AsyncGuest.run)
    spawn = wrapping(AsyncGuest.spawn, Job)
    attach = wrapping(AsyncGuest.attach, Job)
    logs = streaming(AsyncGuest.logs)
    jobs = blocking(AsyncGuest.jobs)
    open_tunnel = wrapping(AsyncGuest.open_tunnel, Tunnel)
    forward = wrapping(AsyncGuest.forward, Forward)
    reverse = wrapping(AsyncGuest.reverse, Forward)
    ping = blocking(AsyncGuest.ping)
    info = blocking(AsyncGuest.info)
    configure = blocking(AsyncGuest.configure)
    services = blocking(AsyncGuest.services)
    wait_for_services = blocking(AsyncGuest.wait_for_services)
    shutdown = blocking(AsyncGuest.shutdown)


def connect(address: str, *, timeout: float | None = 30.0, patience: float = PATIENCE) -> Guest:
    """Wait up to `timeout` seconds for the guest to boot.

    `address` is firecracker:PATH, vsock:CID or unix:PATH. From then on, calls raise `GuestLost`
    once the guest has been silent for `patience` seconds.
    """
    return Guest(portal.call(lambda: connect_async(address, timeout=timeout, patience=patience)))
