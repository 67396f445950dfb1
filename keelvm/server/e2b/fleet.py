"""The sandboxes that the server has made: starting, pausing and expiring them."""

import logging
import secrets
import time
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup
from msgspec import structs

from vsock_rpc import GuestError, UnknownUser

from ...config.rules import Rule
from ...errors import CannotRestore, NoSuchSandbox, SandboxError
from ...home import records
from ...hosts.base import Handle
from .. import leases
from ..admission import Admission
from ..errors import ApiError
from . import starting, stored
from .http.errors import gone, unsupported
from .network import Network, narrowed
from .session import Session
from .starting import Options, Starter
from .stored import Lease, Snapshot
from .templates.builds import Builds

log = logging.getLogger("keelvm")

FORK = "e2b-fork-"  # The snapshots that last only for a fork.
_OFFLINE = {"allow": [], "secrets": [], "net": "none"}


class Fleet:
    def __init__(
        self, starter: Starter, builds: Builds, admission: Admission, group: TaskGroup
    ) -> None:
        self.pending: dict[str, anyio.Event] = {}  # See `create_later`.
        self._group = group
        self.sessions: dict[str, Session] = {}
        self.builds = builds
        self.expiry = leases.Expiry(self.sessions, self._expire)
        self._starter = starter
        self._admission = admission
        self.host = starter.host

    async def recover(self) -> None:
        for path in stored.lease_files():
            try:
                lease = records.load(path, Lease, newest=stored.FORMAT)
            except SandboxError as error:  # One bad record must not lock the others out.
                log.warning("%s", error)
                continue
            assert lease
            self.sessions[lease.id] = session = Session(lease)
            try:
                await self._find(session)
            except SandboxError as error:
                log.warning("%s", error)
            if session.is_running:
                self._admission.count(lease.name)
            if session.is_running and not session.handle.is_saving():
                lease.paused = False
                with suppress(GuestError, OSError):
                    await session.processes.detach_all()  # The server before may have been killed.
        for info in await self.host.list_snapshots():
            if info.name.startswith(FORK):
                await self.host.remove_snapshot(info.name)

    async def get(self, sandbox: str) -> Session:
        if session := self.sessions.get(sandbox):
            await self._find(session)
            if session.is_listed:
                return session
        raise ApiError(404, f"The sandbox {sandbox} was not found")

    async def _find(self, session: Session) -> None:
        """Its node may have been down when this server started."""
        if not (session.is_attached or session.lock.locked()):
            with suppress(NoSuchSandbox):
                self._attach(session, await self.host.connect(session.lease.name, stopped_ok=True))
        await session.refresh()

    def _attach(self, session: Session, handle: Handle) -> None:
        if not session.is_attached:
            handle.secrets = self._starter.secrets
            session.attach(handle)

    async def refreshed(self) -> list[Session]:
        found = {info.name: info for info in await self.host.list({})}
        for session in self.sessions.values():
            if session.is_attached and not session.lock.locked():
                session.info = found.get(session.lease.name)
        return list(self.sessions.values())

    def new_lease(self, template: str, timeout: int, **fields: Any) -> Lease:
        now, token = time.time(), secrets.token_hex(32)
        fields |= {"template": template, "timeout": timeout, "started": now, "ends": now + timeout}
        lease = Lease(id=secrets.token_hex(10), token=token, **fields)
        if lease.network and not lease.network.allow_public_traffic:
            lease.traffic_token = secrets.token_hex(32)
        return lease

    async def create(self, lease: Lease, source: str | None, **sizes: Any) -> Session:
        """From the lease's template or, for a fork, from the snapshot `source`."""
        allow = narrowed(self._starter.widest, lease.network or Network(), offline=lease.offline)
        options, unsaved = await self._how_to_start(lease, source or lease.template)
        lease.ends = time.time() + lease.timeout  # That may have waited for a build.
        for other in list(self.sessions.values()) if lease.request else ():
            if other.lease.request == lease.request:
                async with other.lock:
                    return await self.get(other.lease.id)
        async with self._admission.room_for(lease.name):
            # Noted first, so that a sandbox is never left with no one to expire it.
            self.sessions[lease.id] = session = Session(lease)
            async with session.lock:
                try:
                    session.save()
                    try:
                        await self._make(session, options | sizes, allow)
                    except CannotRestore:  # As with another size, or under a newer VMM.
                        if not unsaved:
                            raise
                        await self._make(session, unsaved | sizes, allow)
                    session.save()
                except BaseException:
                    with anyio.CancelScope(shield=True):
                        await self._remove(session)
                    raise
        return session

    def create_later(self, lease: Lease, **sizes: Any) -> None:
        """For a create that takes longer than an SDK waits. Calls on it wait for `pending`."""
        made = self.pending[lease.id] = anyio.Event()

        async def create() -> None:
            try:
                await self.create(lease, None, **sizes)
            except Exception as error:
                log.warning("%s could not be created: %s", lease.id, error)
            finally:
                del self.pending[lease.id]
                made.set()

        self._group.start_soon(create)

    async def connect(self, session: Session, timeout: int, **options: Any) -> bool:
        """Returns whether it had to be resumed. Its time is never shortened."""
        async with session.lock:
            await self.get(session.lease.id)
            if await session.handle.is_running():
                if time.time() + timeout > session.lease.ends:
                    await self._set_end(session, timeout)
                return False
            await session.refresh()
            boots = bool(options.get("cold") or not session.info or session.info.state != "paused")
            options |= {name: self._starter.options.get(name) for name in ("harness_env", "wait")}
            async with self._admission.room_for(session.lease.name):
                await self._start(session, timeout, options)
            await self._finish_start(session, timeout, has_booted=boots)
            await session.processes.detach_all()  # Their streams have ended, if it paused itself.
            return True

    async def wake(self, session: Session) -> None:
        """Resume it if it is set to resume on a call. Raises unless it is running then."""
        await session.refresh()
        if session.is_listed and session.lease.auto_resume and not session.is_running:
            await self.connect(session, session.lease.timeout)
            await session.refresh()
        if not (session.is_listed and session.is_running):
            raise gone(session.lease.id)

    async def set_network(self, session: Session, network: Network, *, offline: bool) -> None:
        """Replace what it may reach."""
        allow = narrowed(self._starter.widest, network, offline=offline)
        async with session.lock:
            if session.info and session.info.net == "none":
                await session.handle.set_rules(self._starter.widest if allow is None else allow)
            elif allow is not None:
                raise unsupported("Limiting a sandbox that was created with a NIC")
            lists = {"allow_out": network.allow_out, "deny_out": network.deny_out}
            session.lease.network = structs.replace(session.lease.network or Network(), **lists)
            session.lease.offline = offline
            session.save()

    async def set_timeout(self, session: Session, timeout: int) -> None:
        async with session.lock:
            await self._set_end(session, timeout)

    async def pause(self, session: Session, *, memory: bool) -> None:
        async with session.lock:
            if not await session.handle.is_running():
                await self.get(session.lease.id)
                raise ApiError(409, f"The sandbox {session.lease.id} is paused already")
            await session.processes.detach_all()
            session.lease.paused = True  # First, or a crash now would let a paused one expire.
            session.save()
            try:
                await (session.box.pause() if memory else session.handle.stop(force=False))
            except Exception:  # If we are only cancelled, the pause goes on without us.
                await session.refresh()
                session.lease.paused = not session.is_running
                session.save()
                raise

    async def kill(self, session: Session) -> None:
        async with session.lock:
            await self._remove(session)

    async def _expire(self, session: Session) -> None:
        if session.lease.auto_pause and session.is_attached and await session.handle.describe():
            session.lease.paused = True
            session.save()
        else:
            await self._remove(session)

    async def _how_to_start(self, lease: Lease, template: str) -> tuple[Options, Options | None]:
        """The options, and any that would do without saved memory. This fills in the lease."""
        starter = self._starter
        if starter.offers(template):
            return starter.for_image(starter.images.get(template)), None
        if await self.host.has_snapshot(template):
            options = {"snapshot": template, "harness_env": starter.options.get("harness_env")}
            if kept := records.load(stored.snapshot_file(template), Snapshot, newest=stored.FORMAT):
                lease.env, lease.built = kept.env | lease.env, kept.built
                return options | {"cold": kept.cold}, None
            return options, None
        build = await self.builds.ready(template)
        lease.built, unsaved = build.defaults, starter.for_image(build.image) | build.sizes
        if not (build.defaults.start and await self.host.has_snapshot(build.snapshot)):
            return unsaved, None
        # The operator's options of today, and not those that the template was built under.
        same: Options = {"allow": [], "secrets": [], "net": "none", "privileged": False}
        same |= {key: value for key, value in unsaved.items() if value is not None}
        return same | {"snapshot": build.snapshot, "image": None, "warm": None}, unsaved

    async def _make(self, session: Session, options: Options, allow: list[Rule] | None) -> None:
        """`allow` is None for the rules that the options or the snapshot have."""
        lease = session.lease
        is_restored = bool(options.get("snapshot")) and not options.get("cold")
        if lease.offline and not allow:
            options = options | _OFFLINE
        elif allow is not None:
            options = options | {"net": "none"} if self._starter.has_nic else options
            if is_restored:  # Its programs run before the rules can be set.
                options = options | {"allow": [], "secrets": None}
        await self._start(session, lease.timeout, options)
        if allow is not None:
            await session.handle.set_rules(allow)
        with suppress(UnknownUser):
            user = lease.built.user if lease.built else "user"
            await session.box.files.exists("/", user=user)
            lease.user = user
        await self._finish_start(session, lease.timeout, has_booted=not is_restored)

    async def _start(self, session: Session, timeout: int, options: Options) -> None:
        built = session.lease.built
        lifetime = timeout + leases.RETRY + starting.READY_TIMEOUT * bool(built and built.start)
        box = await self._starter.start(session.lease.name, options | {"lifetime": lifetime})
        await box.aclose()
        self._attach(session, box._handle)
        session.processes.forget_handles()
        await session.refresh()

    async def _finish_start(self, session: Session, timeout: int, *, has_booted: bool) -> None:
        lease = session.lease
        try:
            if lease.built and lease.built.start:
                await starting.share_env(session.box, lease.env)
                if has_booted:
                    await starting.run_start_command(session.box, lease.built)
        finally:
            lease.started, lease.timeout = time.time(), timeout
            await self._set_end(session, timeout)

    async def _set_end(self, session: Session, seconds: float) -> None:
        lease = session.lease
        await session.handle.expire(seconds, pause=lease.auto_pause and lease.keeps_memory)
        lease.ends, lease.paused = time.time() + seconds, False
        session.save()
        self.expiry.note_change()

    async def _remove(self, session: Session) -> None:
        session.is_killed = True
        try:
            await (
                session.box.remove()
                if session.is_attached
                else self.host.remove(session.lease.name)
            )
        except Exception:
            session.is_killed = False
            raise
        stored.lease_file(session.lease.id).unlink(missing_ok=True)
        self.sessions.pop(session.lease.id, None)
