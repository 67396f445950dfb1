"""Harness services as jobs, and the calls about them."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import cast

import trio

from harness_loader import manifest, services
from harness_loader.manifest import Manifest
from harness_loader.services import Env, Service, StartError
from vsock_rpc.wire import harnesses as wire
from vsock_rpc.wire.errors import GuestError, InvalidArgument
from vsock_rpc.wire.jobs import Command, Start

from ..jobs.job import Job
from ..jobs.launch import check_env
from ..jobs.table import JobTable
from ..linux import accounts
from ..rpc.connection import Connection
from ..rpc.server import Handlers
from ..tasks import Tasks

_LAST_OUTPUT = 4096
_CHECKER = "keelvm"  # The owner of the jobs that check for readiness.


class _Run:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.id = job.id

    async def wait(self) -> int:
        await self._job.log.finished.wait()
        return self._job.outcome.exit_code if self._job.outcome else 125

    async def kill(self) -> None:
        await self._job.kill()

    def last_output(self) -> bytes:
        log = self._job.log
        frames = log.read(max(log.start, log.end - _LAST_OUTPUT), log.end)
        return b"".join(data for _, data in frames)


class _Spawner:
    def __init__(self, jobs: JobTable) -> None:
        self._jobs = jobs
        self._runs: Counter[str] = Counter()

    async def start(self, spec: Manifest, env: Env) -> _Run:
        assert spec.command
        self._runs[spec.name] += 1
        call = Start(_command(spec, env, spec.command), id=f"{spec.name}.{self._runs[spec.name]}")
        try:
            job = await self._jobs.start(call, keeps_awake=False)
        except OSError as error:
            raise StartError(f"{os.fsdecode(error.filename or b'')}: {error.strerror}") from None
        except GuestError as error:
            raise StartError(str(error)) from None
        job.service = spec.name
        return _Run(job)

    async def succeeds(self, spec: Manifest, env: Env, command: manifest.Command) -> bool:
        call = Start(_command(spec, env, command), _CHECKER, id=os.urandom(6).hex())
        try:
            with trio.CancelScope(shield=True):
                check = _Run(await self._jobs.start(call, keeps_awake=False))
        except (OSError, GuestError):
            return False
        self._jobs.release(_CHECKER, [call.id])
        try:
            return await check.wait() == 0
        finally:
            with trio.CancelScope(shield=True):
                await check.kill()


class HarnessService:
    def __init__(self, tasks: Tasks, jobs: JobTable, specs: Sequence[Manifest]) -> None:
        self._tasks = tasks
        self._changed = trio.lowlevel.ParkingLot()
        self._scopes: list[trio.CancelScope] = []
        spawner = _Spawner(jobs)
        self._services = {
            spec.name: Service(spec, spawner, self._wake) for spec in specs if spec.command
        }

    def handlers(self) -> Handlers:
        return {wire.ListServices: self.describe}

    def check_env(self, envs: Mapping[str, Env]) -> None:
        for name, env in envs.items():
            if name not in self._services:
                raise InvalidArgument(f"no harness named {name!r} has a command")
            check_env(env)

    def set_env(self, envs: Mapping[str, Env]) -> None:
        for name, env in envs.items():
            self._services[name].set_env(env)

    def start(self) -> None:
        if not self._scopes:
            for service in self._services.values():
                self._scopes.append(scope := trio.CancelScope())
                self._tasks.start(_supervise, service, scope)

    def stop(self) -> None:
        """Start nothing more. The jobs are left to the shutdown."""
        for scope in self._scopes:
            scope.cancel()

    async def describe(self, call: wire.ListServices, connection: Connection) -> wire.ServiceList:
        if call.wait:
            async with connection.cancel_on_disconnect():
                while not self._done_starting():
                    await self._changed.park()
        return wire.ServiceList([_describe(service) for service in self._services.values()])

    def _done_starting(self) -> bool:
        states = {service.state for service in self._services.values()}
        return services.FAILED in states or states <= {services.READY, services.EXITED}

    def _wake(self) -> None:
        self._changed.unpark_all()


async def _supervise(service: Service, scope: trio.CancelScope) -> None:
    with scope:
        await service.supervise()


def _command(spec: Manifest, env: Env, command: manifest.Command) -> Command:
    return Command(
        argv=[] if isinstance(command, str) else [word.encode() for word in command],
        shell=command.encode() if isinstance(command, str) else None,
        env={**{name.encode(): str(value).encode() for name, value in spec.env.items()}, **env},
        workdir=spec.resolve(spec.workdir or ".").encode(),
        user=accounts.image_user() if spec.user is None else str(spec.user),
    )


def _describe(service: Service) -> wire.ServiceInfo:
    job = service.run.id if service.run else None
    return wire.ServiceInfo(
        service.spec.name,
        cast(wire.ServiceState, service.state),
        service.restarts,
        job,
        service.problem,
        service.last_output,
    )
