"""The sandboxes that the server has made: starting, pausing and expiring them."""

import logging
import math
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, cast

import anyio

from vsock_rpc import GuestError, UnknownUser

from ...config.generated import VmOptions
from ...errors import SandboxError
from ...home import records, snapshots
from ...pool import AsyncPool
from ...sandbox import AsyncSandbox
from ...supervisor import client
from ...supervisor.protocol import Expire
from . import stored
from .http.errors import ApiError
from .session import Session
from .stored import Lease, Template

log = logging.getLogger("keelvm")

BASE = "base"
FORK = "e2b-fork-"  # The snapshots that last only for a fork.
_OFFLINE = {"allow": [], "secrets": [], "net": "none"}
_RETRY = 5.0


class Fleet:
    """`options` are every sandbox's, and `images` are the templates besides `base`."""

    def __init__(self, options: VmOptions, images: Mapping[str, str], limit: int) -> None:
        self.sessions: dict[str, Session] = {}
        self.pool: AsyncPool | None = None  # Of `base`, with `options` as they are.
        self._options = options
        self._images = images
        self._limit = limit
        self._starting: set[str] = set()
        self._starts = anyio.Semaphore(2 * len(os.sched_getaffinity(0)))
        self._changed = anyio.Event()

    async def recover(self) -> None:
        for path in stored.lease_files():
            try:
                lease = records.load(path, Lease, newest=stored.FORMAT)
            except SandboxError as error:  # One bad record must not lock the others out.
                log.warning("%s", error)
                continue
            assert lease
            self.sessions[lease.id] = session = Session(lease)
            if session.is_running and not session.folder.is_saving():
                lease.paused = False
                with suppress(GuestError, OSError):
                    await session.processes.detach_all()  # The server before may have been killed.
        for path in snapshots.every():
            if path.name.startswith(FORK):
                snapshots.remove(path)

    async def warm_up(self) -> None:
        """So that no create waits for a build or a boot, and bad options show at once."""
        for template in (BASE, *self._images):
            await (await AsyncSandbox.start(**self._how_to_start(template))).stop()

    def get(self, sandbox: str) -> Session:
        if (session := self.sessions.get(sandbox)) and session.is_listed:
            return session
        raise ApiError(404, f"The sandbox {sandbox} was not found")

    def is_image(self, template: str) -> bool:
        return template == BASE or template in self._images

    def new_lease(self, template: str, timeout: int, **fields: Any) -> Lease:
        now, token = time.time(), secrets.token_hex(32)
        fields |= {"template": template, "timeout": timeout, "started": now, "ends": now + timeout}
        return Lease(id=secrets.token_hex(10), token=token, **fields)

    async def create(self, lease: Lease, source: str | None, **sizes: Any) -> Session:
        """From the lease's template or, for a fork, from the snapshot `source`."""
        for other in list(self.sessions.values()) if lease.request else ():
            if other.lease.request == lease.request:
                async with other.lock:
                    return self.get(other.lease.id)
        options = self._how_to_start(source or lease.template) | sizes
        if (name := options.get("snapshot")) and (
            kept := records.load(stored.template_file(name), Template, newest=stored.FORMAT)
        ):
            lease.env, options["cold"] = kept.env | lease.env, kept.cold
        with self._room_for(lease.id):
            # Noted first, so that a sandbox is never left with no one to expire it.
            self.sessions[lease.id] = session = Session(lease)
            async with session.lock:
                try:
                    session.save()
                    options |= _OFFLINE if lease.offline else {}
                    is_plain = options == self._how_to_start(BASE)
                    await self._start(session, lease.timeout, options, pooled=is_plain)
                    with suppress(UnknownUser):
                        await session.box.files.exists("/", user="user")
                        lease.user = "user"
                    session.save()
                except BaseException:
                    with anyio.CancelScope(shield=True):
                        await self._remove(session)
                    raise
        return session

    async def connect(self, session: Session, timeout: int, **options: Any) -> bool:
        """Returns whether it had to be resumed. Its time is never shortened."""
        async with session.lock:
            self.get(session.lease.id)
            if await client.wait_until_ready(session.folder):
                await self._set_end(session, max(timeout, session.lease.ends - time.time()))
                return False
            with self._room_for(session.lease.id):
                env = {
                    "harness_env": self._options.get("harness_env"),
                    "wait": self._options.get("wait"),
                }
                await self._start(session, timeout, options | env)
            await session.processes.detach_all()  # Their streams have ended, if it paused itself.
            return True

    async def set_timeout(self, session: Session, timeout: int) -> None:
        async with session.lock:
            await client.require_running(session.folder)
            await self._set_end(session, timeout)

    async def pause(self, session: Session, *, memory: bool) -> None:
        async with session.lock:
            if not await client.wait_until_ready(session.folder):
                self.get(session.lease.id)
                raise ApiError(409, f"The sandbox {session.lease.id} is paused already")
            await session.processes.detach_all()
            session.lease.paused = True  # First, or a crash now would let a paused one expire.
            session.save()
            try:
                await (session.box.pause() if memory else client.stop(session.folder, force=False))
            except Exception:  # If we are only cancelled, the pause goes on without us.
                session.lease.paused = not session.is_running
                session.save()
                raise

    async def kill(self, session: Session) -> None:
        async with session.lock:
            await self._remove(session)

    async def expire_forever(self) -> None:
        """Each supervisor ends its VM on time, with or without us. This clears up afterwards."""
        while True:
            self._changed = anyio.Event()
            for session in list(self.sessions.values()):
                if session.seconds_left <= 0 and not session.lock.locked():
                    try:
                        await self._expire(session)
                    except (SandboxError, OSError) as error:
                        log.warning("%s could not be expired: %s", session.lease.id, error)
            left = min((s.seconds_left for s in self.sessions.values()), default=math.inf)
            with anyio.move_on_after(left if left > 0 else _RETRY):
                await self._changed.wait()

    async def _expire(self, session: Session) -> None:
        async with session.lock:
            if session.seconds_left > 0:
                return
            if session.lease.auto_pause and session.folder.config():
                session.lease.paused = True
                session.save()
            else:
                await self._remove(session)

    def _how_to_start(self, template: str) -> dict[str, Any]:
        if self.is_image(template):
            image = {} if template == BASE else {"image": self._images[template], "root_disk": None}
            return {"warm": True, **self._options, **image}
        if template in (path.name for path in snapshots.every()):
            return {"snapshot": template, "harness_env": self._options.get("harness_env")}
        known = ", ".join([BASE, *self._images])
        raise ApiError(404, f"The template {template!r} is not a snapshot, nor one of: {known}")

    @contextmanager
    def _room_for(self, sandbox: str) -> Iterator[None]:
        # A paused one is not looked at, since there may be very many of those.
        awake = (session for session in self.sessions.values() if not session.lease.paused)
        running = {session.lease.id for session in awake if session.folder.in_use()}
        if len((running | self._starting) - {sandbox}) >= self._limit:
            raise ApiError(429, f"{self._limit} sandboxes are running: see --max-sandboxes")
        self._starting.add(sandbox)
        try:
            yield
        finally:
            self._starting.discard(sandbox)

    async def _start(
        self, session: Session, timeout: int, options: Mapping[str, Any], *, pooled: bool = False
    ) -> None:
        name, lifetime = session.lease.name, timeout + _RETRY
        if pooled and self.pool:
            box = await self.pool._take(name, {"lifetime": lifetime})
        else:
            async with self._starts:
                given = cast(VmOptions, {**options, "lifetime": lifetime})
                box = await AsyncSandbox.start(name, **given)
        await box.aclose()
        session.processes.forget_handles()
        session.lease.started, session.lease.timeout = time.time(), timeout
        await self._set_end(session, timeout)

    async def _set_end(self, session: Session, seconds: float) -> None:
        lease = session.lease
        await client.send(session.folder, Expire(seconds, lease.auto_pause), "took no timeout")
        lease.ends, lease.paused = time.time() + seconds, False
        session.save()
        self._changed.set()

    async def _remove(self, session: Session) -> None:
        await session.box.remove()
        stored.lease_file(session.lease.id).unlink(missing_ok=True)
        self.sessions.pop(session.lease.id, None)
