"""`AsyncGuest`: the calls on one guest."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Self, Unpack

import anyio

from ..wire import frames, system
from ..wire import jobs as wire
from ..wire.frames import Kind
from ..wire.harnesses import ListServices, ServiceInfo
from ..wire.jobs import JobInfo
from ..wire.system import Info
from .files.calls import AsyncFiles
from .jobs import commands
from .jobs.commands import Callback, JobOptions, Text
from .jobs.handle import AsyncJob
from .jobs.output import Chunks
from .jobs.results import MAX_OUTPUT, Chunk, CommandFailed, Result, ServiceFailed
from .sources import Content, Source
from .streams import AsyncStream
from .tasks import Opening
from .transport.address import Address
from .transport.link import Link, new_id
from .transport.retries import Exchange
from .tunnels import forwards, tunnel
from .tunnels.forwards import AsyncForward
from .tunnels.tunnel import AsyncTunnel

PATIENCE = 20.0
# Just under the guest's limit on jobs, so that further runs queue here and are not refused.
_MAX_RUNS = 1000


def connect_async(
    address: str, *, timeout: float | None = 30.0, patience: float = PATIENCE
) -> Opening["AsyncGuest"]:
    """Wait up to `timeout` seconds for the guest to boot.

    `address` is firecracker:PATH, vsock:CID or unix:PATH. From then on, calls raise `GuestLost`
    once the guest has been silent for `patience` seconds.
    """

    async def connect() -> AsyncGuest:
        guest = AsyncGuest(address, patience)
        await guest._link.wait_for_boot(timeout)
        return guest

    return Opening(connect())


class AsyncGuest:
    """Made by `connect_async`. Any number of tasks on one event loop may share it."""

    def __init__(self, address: str, patience: float = PATIENCE) -> None:
        self._link = Link(Address.parse(address), patience)
        self._runs = anyio.Semaphore(_MAX_RUNS, fast_acquire=True)
        self.address = address
        self.files = AsyncFiles(self._link)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Disconnect. This client's unfinished foreground jobs are killed."""
        await self._link.close()

    async def run(
        self,
        command: Text | Sequence[Text],
        *,
        input: Content | None = None,
        check: bool = False,
        text: bool = False,
        on_stdout: Callback | None = None,
        on_stderr: Callback | None = None,
        max_output: int | None = MAX_OUTPUT,
        **options: Unpack[JobOptions],
    ) -> Result:
        """Run an argv, or a string under the shell, to its end. Cancelling this kills the job."""
        source = None if input is None else Source(input, gather=False)
        built = commands.build(command, options, stdin=source is not None)
        call = wire.Start(built, self._link.owner, follow=True, id=new_id())
        async with self._runs:
            job = await commands.start(self._link, call, text=text, max_output=max_output)
            callbacks = {"stdout": on_stdout, "stderr": on_stderr}
            result = await commands.finish(job, source, callbacks, built.timeout)
        if check and result.exit_code:
            raise CommandFailed(result)
        return result

    async def spawn(
        self,
        command: Text | Sequence[Text],
        *,
        stdin: bool = False,
        detach: bool = False,
        id: str | None = None,
        text: bool = False,
        max_output: int | None = MAX_OUTPUT,
        **options: Unpack[JobOptions],
    ) -> AsyncJob:
        """Start a job and return at once. Repeating an `id` returns that job, and runs nothing.

        A foreground job waits for its output to be read, and ends with this client. A detached
        one outlives it and never waits: its oldest unread output is dropped.
        """
        built = commands.build(command, options, stdin=stdin)
        owner = None if detach else self._link.owner
        call = wire.Start(built, owner, id=new_id() if id is None else id)
        return await commands.start(self._link, call, text=text, max_output=max_output)

    async def attach(
        self,
        job: str,
        *,
        replay: bool = True,
        text: bool = False,
        max_output: int | None = MAX_OUTPUT,
    ) -> AsyncJob:
        """Follow a job from the oldest output that is kept or, without `replay`, from now."""
        exchange = Exchange(self._link, wire.GetJob(job))
        info = await exchange.result()
        call = wire.Output(job, 0 if replay else info.output)
        output = Chunks(self._link, call, max_output=max_output, boot=exchange.boot)
        return AsyncJob(self._link, output, info.pid, text=text)

    def logs(self, job: str) -> AsyncStream[Chunk]:
        """The output of a job that is kept now, without waiting for more."""
        return Chunks(self._link, wire.Output(job, follow=False), max_output=0)

    async def jobs(self) -> list[JobInfo]:
        """Running jobs and recent ones, in the order that they started."""
        return (await self._link.call(wire.ListJobs())).jobs

    def open_tunnel(self, target: int | Text) -> Opening[AsyncTunnel]:
        """A stream to a TCP port on the guest's loopback, or to a Unix socket's path."""
        return Opening(tunnel.open_to(self._link, target))

    def forward(
        self, target: int | Text, port: int = 0, *, host: str = "127.0.0.1"
    ) -> Opening[AsyncForward]:
        """Listen on the host's `port`, or a free one, and lead it to `target` in the guest."""
        return Opening(forwards.into_guest(self._link, target, host, port))

    def reverse(self, target: tuple[str, int], port: int = 0) -> Opening[AsyncForward]:
        """Listen on the guest's `port`, or a free one, and lead it to one (host, port) of ours."""
        return Opening(forwards.out_of_guest(self._link, target, port))

    async def ping(self) -> float:
        """The round trip, in seconds."""
        began = time.perf_counter()
        await self._link.call(system.Ping())
        return time.perf_counter() - began

    async def info(self) -> Info:
        return await self._link.call(system.GetInfo())

    async def configure(
        self,
        *,
        hostname: str | None = None,
        env: Mapping[str, str] | None = None,
        hosts: Mapping[str, str] | None = None,
        ca: str | bytes | None = None,
        harness_env: Mapping[str, Mapping[str, str] | Mapping[bytes, bytes]] | None = None,
        forked: bool = False,
    ) -> None:
        """Give the guest this machine's time and fresh entropy, and set what is passed.

        `env` is every later job's, and `hosts` maps names to addresses in /etc/hosts. `ca` is
        a certificate in PEM for the guest's programs to trust. Each replaces what an earlier call
        set. `harness_env` is added to the environment of each named harness's service, which
        starts again if that is a change.

        Call this after a boot and after a restore, with `forked` if the guest is a copy.
        """
        call = system.Configure(
            hostname=hostname,
            env=None if env is None else commands.encode_env(env),
            hosts=None if hosts is None else dict(hosts),
            harness_env={k: commands.encode_env(v) for k, v in (harness_env or {}).items()},
            forked=forked,
            ca=None if ca is None else os.fsencode(ca),
        )

        def request(age: float) -> list[bytes]:
            if "init" in exchange.connection.hello.capabilities:
                call.clock_ns, call.entropy = time.time_ns(), os.urandom(64)
            return [frames.encode(Kind.CALL, call)]

        exchange = Exchange(self._link, call, request=request)
        await exchange.result()
        if forked:
            self._link.forget_connections()  # They were greeted with the original's boot id.

    async def services(self) -> list[ServiceInfo]:
        """The state of each harness that has a command."""
        return (await self._link.call(ListServices())).services

    async def wait_for_services(self) -> list[ServiceInfo]:
        """Return once each is ready or has finished, or raise `ServiceFailed`."""
        services = (await self._link.call(ListServices(wait=True))).services
        for service in services:
            if service.state == "failed":
                raise ServiceFailed(service)
        return services

    async def shutdown(self, grace: float = 5.0) -> None:
        """Ask the guest to stop, and disconnect. Jobs get `grace` seconds after their TERM."""
        await self._link.call(system.Shutdown(grace))
        await self._link.close(leave=False)
