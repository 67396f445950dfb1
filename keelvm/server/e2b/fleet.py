"""The sandboxes that the server has made: starting, pausing and expiring them."""

import logging
import secrets
import time
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup
from msgspec import structs

from keelvm_build.images import bases
from vsock_rpc import GuestError, UnknownUser, internal

from ... import readiness
from ...config.options import BY_NAME, OPTIONS
from ...config.rules import Rule
from ...errors import CannotRestore, NoSuchSandbox, SandboxError
from ...home import keys, records, without_owner
from ...home.keys import OPERATOR, Key
from ...hosts.base import Handle
from ...sandbox import handle_of
from ..errors import ApiError
from . import starting, stored
from .http.errors import gone, unsupported
from .network import Network, narrowed
from .served import Served
from .starting import Options, Starter
from .stored import Record, Snapshot
from .templates.builds import INTERPRETER, Builds

log = logging.getLogger("keelvm")

FORK = "e2b-fork-"  # The snapshots that last only for a fork.
_TIDY_INTERVAL = 5
_START_TIME = 30  # Seconds from a guest's boot until its own time begins.
_OFFLINE = {"allow": [], "secrets": [], "net": "none"}


class Fleet:
    def __init__(self, starter: Starter, builds: Builds, group: TaskGroup) -> None:
        self.pending: dict[str, anyio.Event] = {}  # See `create_later`.
        self._group = group
        self.sandboxes: dict[str, Served] = {}
        self.builds = builds
        self._starter = starter
        self.host = starter.host

    async def recover(self) -> None:
        for path in stored.record_files():
            try:
                record = records.load(path, Record, newest=stored.FORMAT)
            except SandboxError as error:  # One bad record must not lock the others out.
                log.warning("%s", error)
                continue
            assert record
            self.sandboxes[record.id] = served = Served(record)
            try:
                await self._find(served)
            except SandboxError as error:
                log.warning("%s", error)
            if served.is_running and not served.handle.is_saving():
                record.paused = False
                with suppress(GuestError, OSError):
                    await served.processes.detach_all()  # The server before may have been killed.
            if served.info and not record.paused:
                with suppress(SandboxError):  # Also for one from before there were leases.
                    await self._lease(served, record.ends - time.time())
        for info in await self.host.list_snapshots():
            if without_owner(info.name).startswith(FORK):
                await self.host.remove_snapshot(info.name)

    async def disconnect(self) -> None:
        for served in list(self.sandboxes.values()):
            if served.is_attached:
                await internal.disconnect(served.box)

    async def forget_expired(self) -> None:
        """Their leases have ended the sandboxes themselves."""
        while True:
            for served in list(self.sandboxes.values()):
                if served.record.has_expired and not served.lock.locked():
                    with suppress(SandboxError, OSError):  # The next round may do better.
                        await self.kill(served)
            await anyio.sleep(_TIDY_INTERVAL)

    async def get(self, sandbox: str, key: Key = OPERATOR) -> Served:
        if (served := self.sandboxes.get(sandbox)) and key.sees(served.record.name):
            await self._find(served)
            if served.is_listed:
                return served
        raise ApiError(404, f"The sandbox {sandbox} was not found")

    async def _find(self, served: Served) -> None:
        """Its node may have been down when this server started."""
        if not (served.is_attached or served.lock.locked()):
            with suppress(NoSuchSandbox):
                self._attach(served, await self.host.connect(served.record.name, stopped_ok=True))
        await served.refresh()

    def _attach(self, served: Served, handle: Handle) -> None:
        if not served.is_attached:
            served.attach(self._starter.service.for_client(handle))

    async def refreshed(self) -> list[Served]:
        found = {info.name: info for info in await self.host.list({})}
        for served in self.sandboxes.values():
            if served.is_attached and not served.lock.locked():
                served.info = found.get(served.record.name)
        return list(self.sandboxes.values())

    def new_record(self, template: str, timeout: int, **fields: Any) -> Record:
        now, token = time.time(), secrets.token_hex(32)
        fields |= {"template": template, "timeout": timeout, "started": now, "ends": now + timeout}
        record = Record(id=secrets.token_hex(10), token=token, **fields)
        is_public = record.network.allow_public_traffic if record.network else None
        if is_public is False or (record.owner and not is_public):
            record.traffic_token = secrets.token_hex(32)
        return record

    async def create(self, record: Record, source: str | None, **sizes: Any) -> Served:
        """From the record's template or, for a fork, from the snapshot `source`."""
        allow = narrowed(
            self._starter.offered.allow, record.network or Network(), offline=record.offline
        )
        options, unsaved = await self._how_to_start(record, source or record.template, allow)
        record.ends = time.time() + record.timeout  # That may have waited for a build.
        for other in list(self.sandboxes.values()) if record.request else ():
            if (other.record.owner, other.record.request) == (record.owner, record.request):
                async with other.lock:
                    return await self.get(other.record.id)
        async with self._room_for(record, options | sizes):
            # Noted first, so that a sandbox is never left with no one to expire it.
            self.sandboxes[record.id] = served = Served(record)
            async with served.lock:
                try:
                    await served.save()
                    try:
                        await self._make(served, options | sizes, allow)
                    except CannotRestore:  # As with another size, or under a newer VMM.
                        if not unsaved:
                            raise
                        await self._make(served, unsaved | sizes, allow)
                    await served.save()
                except BaseException:
                    with anyio.CancelScope(shield=True):
                        await self._remove(served)
                    raise
        return served

    def create_later(self, record: Record, **sizes: Any) -> None:
        """For a create that takes longer than an SDK waits. Calls on it wait for `pending`."""
        made = self.pending[record.id] = anyio.Event()

        async def create() -> None:
            try:
                await self.create(record, None, **sizes)
            except Exception as error:
                log.warning("%s could not be created: %s", record.id, error)
            finally:
                del self.pending[record.id]
                made.set()

        self._group.start_soon(create)

    async def connect(self, served: Served, timeout: int, **options: Any) -> bool:
        """Returns whether it had to be resumed. Its time is never shortened."""
        async with served.lock:
            await self.get(served.record.id)
            if await served.handle.is_running():
                if time.time() + timeout > served.record.ends:
                    await self._set_end(served, timeout)
                return False
            await self._lease(served, timeout)  # Or a sweep could take it just now.
            await served.refresh()
            boots = bool(options.get("cold") or not served.info or served.info.state != "paused")
            options |= {name: self._starter.options.get(name) for name in ("harness_env", "wait")}
            async with self._room_for(served.record, options):
                await self._start(served, timeout, options)
            await self._finish_start(served, timeout, has_booted=boots)
            await served.processes.detach_all()  # Their streams have ended, if it paused itself.
            return True

    async def wake(self, served: Served) -> None:
        """Resume it if it is set to resume on a call. Raises unless it is running then."""
        await served.refresh()
        if served.is_listed and served.record.auto_resume and not served.is_running:
            await self.connect(served, served.record.timeout)
            await served.refresh()
        if not (served.is_listed and served.is_running):
            raise gone(served.record.id)

    async def set_network(self, served: Served, network: Network, *, offline: bool) -> None:
        """Replace what it may reach."""
        allow = narrowed(self._starter.offered.allow, network, offline=offline)
        async with served.lock:
            if served.info and served.info.net == "none":
                await served.handle.set_rules(
                    self._starter.offered.allow if allow is None else allow
                )
            elif allow is not None:
                raise unsupported("Limiting a sandbox that was created with a NIC")
            lists = {"allow_out": network.allow_out, "deny_out": network.deny_out}
            served.record.network = structs.replace(served.record.network or Network(), **lists)
            served.record.offline = offline
            await served.save()

    async def set_timeout(self, served: Served, timeout: int) -> None:
        async with served.lock:
            if not await served.handle.is_running():
                raise ApiError(404, f"The sandbox {served.record.id} is not running")
            await self._set_end(served, timeout)

    async def pause(self, served: Served, *, memory: bool) -> None:
        async with served.lock:
            if not await served.handle.is_running():
                await self.get(served.record.id)
                raise ApiError(409, f"The sandbox {served.record.id} is paused already")
            await served.processes.detach_all()
            served.record.paused = True  # First, or a crash now would let a paused one expire.
            await served.save()
            left = served.record.ends - time.time()
            try:
                await self._lease(served, left)
                await (served.box.pause() if memory else served.handle.stop(force=False))
            except Exception:  # If we are only cancelled, the pause goes on without us.
                await served.refresh()
                served.record.paused = not served.is_running
                await served.save()
                await self._lease(served, served.record.ends - time.time())
                raise

    async def kill(self, served: Served) -> None:
        async with served.lock:
            await self._remove(served)

    def _room_for(self, record: Record, options: Options) -> AbstractAsyncContextManager[None]:
        key = (record.owner and keys.named(record.owner)) or Key(name=record.owner)
        return self._starter.service.room_for(key, record.name, options)

    async def _how_to_start(
        self, record: Record, template: str, allow: list[Rule] | None
    ) -> tuple[Options, Options | None]:
        """The options, and any that would do without saved memory. This fills in the record."""
        starter = self._starter
        if starter.offers(template):
            return starter.for_image(starter.images.get(template)), None
        if template != INTERPRETER:
            template = Key(name=record.owner).stored(template)
        if await self.host.has_snapshot(template):
            options = {"snapshot": template, "harness_env": starter.options.get("harness_env")}
            if kept := records.load(stored.snapshot_file(template), Snapshot, newest=stored.FORMAT):
                record.env, record.built = kept.env | record.env, kept.built
            # Its memory cannot do without a NIC that it had, and a limit on the network takes that.
            saved = await self.host.list_snapshots() if allow is not None else []
            loses_nic = any(info.name == template and info.net != "none" for info in saved)
            return options | {"cold": loses_nic or bool(kept and kept.cold)}, None
        if without_owner(template) == bases.DESKTOP.name and not self.builds.catalog.find(template):
            return await starter.for_desktop(), None
        build = await self.builds.ready(template)
        record.built, unsaved = build.defaults, starter.for_image(build.image) | build.sizes
        if not (build.defaults.start and await self.host.has_snapshot(build.snapshot)):
            return unsaved, None
        # The operator's options of today, and not those that the template was built under.
        names = [option.name for option in OPTIONS if option.names == "access"]
        same: Options = {name: BY_NAME[name].default for name in (*names, "privileged")}
        same |= {key: value for key, value in unsaved.items() if value is not None}
        return same | {"snapshot": build.snapshot, "image": None, "warm": None}, unsaved

    async def _make(self, served: Served, options: Options, allow: list[Rule] | None) -> None:
        """`allow` is None for the rules that the options or the snapshot have."""
        record = served.record
        is_restored = bool(options.get("snapshot")) and not options.get("cold")
        if record.offline and not allow:
            options = options | _OFFLINE
        elif allow is not None:
            options = options | {"net": "none"}
            if is_restored:  # Its programs run before the rules can be set.
                options = options | {"allow": [], "secrets": None}
        await self._start(served, record.timeout, options)
        if allow is not None:
            await served.handle.set_rules(allow)
        with suppress(UnknownUser):
            user = record.built.user if record.built else "user"
            await served.box.files.exists("/", user=user)
            record.user = user
        await self._finish_start(served, record.timeout, has_booted=not is_restored)

    async def _start(self, served: Served, timeout: int, options: Options) -> None:
        built = served.record.built
        lease = served.record.lease(
            timeout + _START_TIME + readiness.TIMEOUT * bool(built and built.start)
        )
        box = await self._starter.start(served.record.name, options, lease)
        await box.aclose()
        self._attach(served, handle_of(box))
        await self._lease(served, lease.seconds)  # One that is not new has not got it yet.
        served.processes.forget_handles()
        await served.refresh()

    async def _finish_start(self, served: Served, timeout: int, *, has_booted: bool) -> None:
        record = served.record
        try:
            if record.built and record.built.start:
                await starting.share_env(served.box, record.env)
                if has_booted:
                    await starting.run_start_command(served.box, record.built)
        finally:
            record.started, record.timeout = time.time(), timeout
            await self._set_end(served, timeout)

    async def _set_end(self, served: Served, seconds: float) -> None:
        served.record.ends, served.record.paused = time.time() + seconds, False
        await self._lease(served, seconds)
        await served.save()

    async def _lease(self, served: Served, seconds: float) -> None:
        lease = served.record.lease(seconds)
        await served.handle.expire(lease.seconds, pause=lease.pauses, kept=lease.kept)

    async def _remove(self, served: Served) -> None:
        served.is_killed = True
        try:
            await (
                served.box.remove() if served.is_attached else self.host.remove(served.record.name)
            )
        except Exception:
            served.is_killed = False
            raise
        stored.record_file(served.record.id).unlink(missing_ok=True)
        self.sandboxes.pop(served.record.id, None)
