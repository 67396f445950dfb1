"""One sandbox on this machine."""

import builtins
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import anyio
from msgspec import structs

from keelvm_build.host.files import atomic_write
from vsock_rpc import AsyncGuest, internal
from vsock_rpc.internal import Address, helper_tasks, in_thread, uninterrupted

from ... import history, linux
from ...config import labels as label_rules
from ...config import mounts, secrets
from ...config.generated import VmOptions
from ...config.rules import Rule, require_gateway
from ...config.secrets import News
from ...egress import log as egress_log
from ...egress.approvals import EgressRequest
from ...egress.log import EgressRecord
from ...errors import AlreadyRunning, NotRunning, SandboxError
from ...history import HistoryRecord
from ...home import listing, records, snapshots, without_owner
from ...home.folders import SAVED, Folder
from ...home.listing import SandboxInfo
from ...home.records import Lease
from ...start.request import Request
from ...supervisor import client, protocol
from ...tasks import threaded
from ..base import Handle, explained
from ..verbs import Labels


class LocalHandle(Handle):
    """A sandbox on this machine. `run` is the pid of the supervisor that began the run."""

    def __init__(self, folder: Folder, run: int | None = None) -> None:
        self.folder, self.run = folder, run
        self.name, self.is_throwaway, self.identity = folder.name, folder.is_throwaway, folder.id
        self.address = Address.parse(folder.address)

    def prepare_client(self, guest: AsyncGuest) -> None:
        internal.tolerate_silence(guest, self.folder.is_saving)
        internal.verify_connections(guest, self.folder.require)

    def is_saving(self) -> bool:
        return self.folder.is_saving()

    def for_others(self) -> Handle:
        return LocalHandle(self.folder.handle_for_others())

    async def describe(self) -> SandboxInfo | None:
        return listing.describe(self.folder) if self.folder.exists() else None

    async def is_running(self) -> bool:
        return await client.wait_until_ready(self.folder)

    async def wait_for_end(self) -> None:
        try:
            if not ((pid := self.folder.supervisor_pid()) and self.folder.in_use()):
                return
            supervisor = linux.pidfd_open(pid)
        except ProcessLookupError:
            return
        except OSError:  # Out of descriptors. Whoever uses it next finds out whether it lives.
            await anyio.sleep_forever()
        try:
            await anyio.wait_readable(supervisor)
        finally:
            os.close(supervisor)

    async def wake(self) -> bool:
        folder, self.absence = self.folder, None
        if folder.is_paused():
            self.absence = f"sandbox {self.name!r} was paused: resume it"
        if folder.is_ready() or not (config := folder.config()):
            return False
        if config.on_idle != "pause" and folder.lease_ends() is None:
            return False
        if await client.wait_until_ready(folder):
            return True
        if not can_wake(folder, is_owner=bool(self.run)):
            return folder.in_use()  # Another call has begun to wake it.
        await self.resume(cold=False)
        return True

    async def snapshot(self, name: str, *, replace: bool = False, labels: Labels = {}) -> None:
        def add() -> None:
            saved = structs.replace(snapshots.read(draft), labels=own)
            records.save(draft / SAVED, saved)
            snapshots.add(draft, name, replace=replace)
            history.add_event(self.folder, f"saved as the snapshot {without_owner(name)}")

        own = label_rules.check("labels", labels)
        if not replace:
            snapshots.check_free(name)
        async with threaded(snapshots.draft()) as draft:
            while not await client.wait_until_ready(self.folder):
                self._require_own()
                await _import_start()
                from ...start import stopped

                with explained(), suppress(AlreadyRunning):
                    await in_thread(partial(stopped.snapshot, self.folder, draft))
                    break
            else:
                await client.snapshot(self.folder, draft)
            await in_thread(add)

    async def fork(
        self, names: Sequence[str | None], leases: Mapping[str, Lease] = {}
    ) -> builtins.list[Handle]:
        targets = [Folder.named(name) for name in names]
        if taken := next((folder.name for folder in targets if not folder.is_new()), None):
            raise SandboxError(f"there is a sandbox named {taken!r} already")
        await self._require_running()
        copies: list[Handle] = []
        at_once = anyio.Semaphore(2 * len(os.sched_getaffinity(0)))

        async def start(folder: Folder, source: Path) -> None:
            async with at_once:
                request = Request(
                    {},
                    source,
                    secrets=self.secrets,
                    lease=leases.get(folder.name),
                    policy=self.policy,
                )
                supervisor = await start_in(folder, request)
                copies.append(LocalHandle(folder, supervisor))
                copies[-1].secrets = self.secrets

        async def remove_copies() -> None:
            for copy in copies:
                with suppress(OSError):  # A sweep removes it, and the others must still go.
                    await copy.remove()

        try:
            with explained():
                async with threaded(snapshots.draft()) as draft:
                    await client.snapshot(self.folder, draft)
                    async with helper_tasks(), anyio.create_task_group() as group:
                        for folder in targets:
                            group.start_soon(start, folder, draft)
        except BaseException:
            await uninterrupted(remove_copies)
            raise
        return copies

    async def restore(self, name: str, *, cold: bool) -> None:
        folder, source = self.folder, snapshots.existing(name)
        folder.require()
        if folder.is_throwaway and not self.run:
            raise SandboxError("a throwaway sandbox can be restored only by whoever started it")
        if (config := client.config_of(folder)).mounts:
            raise mounts.cannot("go back to a snapshot")
        # Two VMs cannot have one tap open.
        makes_way = config.net.startswith("tap:") and folder.is_ready()
        if makes_way:
            await self.pause()
        await _import_start()
        from ...start.handover import Restore

        restore = Restore(folder, self.secrets, self.policy)
        try:
            with explained():
                await restore.run(source, cold=cold)
        finally:
            if restore.supervisor:
                self.run = self.run and restore.supervisor
            elif makes_way:
                await uninterrupted(partial(self.resume, cold=False))

    async def pause(self) -> None:
        if self.is_throwaway and not self.run:
            raise SandboxError("a throwaway sandbox can be paused only by whoever started it")
        if await client.wait_until_ready(self.folder):
            await client.pause(self.folder)
        elif not self.folder.is_paused():
            raise self.folder.not_running()
        elif self.folder.waking():
            await in_thread(partial(snapshots.keep_paused, self.folder))

    async def resume(self, *, cold: bool) -> None:
        folder = self.folder
        request = Request(
            {"cold": cold}, resume_only=True, secrets=self.secrets, policy=self.policy
        )
        while not await client.wait_until_ready(folder):
            folder.require()
            is_anothers = self.is_throwaway and not self.run
            if is_anothers or not (folder.paused.exists() or folder.in_use()):
                raise NotRunning(f"sandbox {self.name!r} is not paused")
            with explained(), suppress(AlreadyRunning):
                await start_in(folder, request)
                self.run = self.run and (folder.origin() or self.run)

    async def extend(self, lifetime: float | None, idle_timeout: float | None) -> None:
        await self._require_running()
        await client.send(
            self.folder, protocol.Extend(lifetime, idle_timeout), "could not be extended"
        )

    async def expire(self, lifetime: float, *, pause: bool, kept: float | None = None) -> None:
        self.folder.require()
        await in_thread(
            partial(self.folder.set_lease, Lease(seconds=lifetime, pauses=pause, kept=kept))
        )
        if await client.wait_until_ready(self.folder):
            await client.send(self.folder, protocol.ReadLease(), "took no timeout")

    async def change_rules(self, rules: builtins.list[Rule], names: builtins.list[str]) -> None:
        await client.change_rules(self.folder, self._offered(rules), names, self._path_limits())

    async def set_rules(self, rules: builtins.list[Rule]) -> None:
        await client.require_running(self.folder)
        if (before := client.config_of(self.folder).allow) != (allow := self._offered(rules)):
            require_gateway()
            dropped = {rule.name for rule in before} - {rule.name for rule in allow}
            change = protocol.ChangeRules(allow, sorted(dropped), self._path_limits())
            await client.send(self.folder, change, "could not change its rules")

    async def update(self, given: VmOptions, unlabel: Sequence[str] = ()) -> builtins.list[str]:
        await _import_start()
        from ...start.updating import update

        with explained():
            return await update(self.folder, given, unlabel, self.secrets, self.policy)

    async def history(self) -> builtins.list[HistoryRecord]:
        await client.update_logs(self.folder)
        found = await in_thread(partial(history.read, self.folder))
        self._check_not_replaced()
        return found

    async def begin_visit(self, visitor: str) -> None:
        request = Request({}, purpose="visit", visitor=visitor)
        while not (self._is_visited_by(visitor) or await client.wait_until_ready(self.folder)):
            self._require_own()
            with explained(), suppress(AlreadyRunning):
                await start_in(self.folder, request)
                return

    async def renew_visit(self, visitor: str) -> None:
        if self._is_visited_by(visitor):
            await client.send(self.folder, protocol.Extend(protocol.VISIT_TERM, None), "has ended")

    async def end_visit(self, visitor: str) -> None:
        if (pid := self.folder.supervisor_pid()) and self._is_visited_by(visitor):
            await client.stop(self.folder, force=False, only=pid)

    def _is_visited_by(self, visitor: str) -> bool:
        run = self.folder.run_state()
        return bool(run and run.visitor == visitor and self.folder.in_use())

    async def egress_log(self, since: float | None = None) -> builtins.list[EgressRecord]:
        path = self.folder.egress_log
        await client.update_logs(self.folder)
        records = await in_thread(
            lambda: egress_log.read(path) if since is None else egress_log.read_since(path, since)
        )
        self._check_not_replaced()
        return records

    async def next_refusal(self, asker: str, wait: float) -> EgressRequest | None:
        require_gateway()
        request, kind = protocol.NextRefusal(asker, wait), EgressRequest | None
        found: EgressRequest | None = await client.send(self.folder, request, "cannot ask", kind)
        return found

    async def stop_asking(self, asker: str) -> None:
        await client.send(self.folder, protocol.StopAsking(asker), "cannot ask")

    async def allow_once(self, request: int, rules: builtins.list[Rule]) -> None:
        answer = protocol.AllowOnce(request, self._offered(rules))
        await client.send(self.folder, answer, "took no answer")

    async def refuse(self, rule: str) -> None:
        await client.send(self.folder, protocol.Refuse(rule), "took no answer")

    async def set_secrets(self, values: dict[str, str], provider: str) -> None:
        secrets.check_bound(values, client.config_of(self.folder).secrets)
        request = protocol.SetSecrets(secrets.values(values, values), provider)
        await client.send(self.folder, request, "took no secret")

    async def watch_secret(self, secret: str, provider: str, wait: float) -> News:
        request = protocol.WatchSecret(secret, provider, wait)
        news: News = await client.send(self.folder, request, "took no secret", News)
        return news

    async def console(self) -> bytes:
        return await in_thread(self.folder.console)

    async def export(self, path: Path) -> None:
        with explained():
            async with threaded(atomic_write(path)) as draft, self.visit() as guest:
                draft.touch(0o600)  # It has the guest's secrets.
                await internal.export(guest, draft)

    async def stop(self, *, force: bool) -> None:
        if self.is_throwaway:  # No one will read its disk again, so it need not be clean.
            await uninterrupted(self.remove)
            return
        self._check_not_replaced()
        was_killed = force and self.folder.is_ready()
        await client.stop(self.folder, force=force)
        if was_killed:
            history.add_event(self.folder, f"{history.STOPPED} by force")
        while self.folder.is_paused():
            with suppress(AlreadyRunning, NotRunning):  # Someone else was quicker.
                await (in_thread(self._discard_memory) if force else self._resume_to_stop())
            await client.stop(self.folder, force=force)

    async def stop_own_run(self) -> None:
        if not self.run:
            return
        if (waking := self.folder.waking()) and waking.origin == self.run:
            await self.stop(force=False)
            return
        pid, is_ours = self.folder.supervisor_pid(), self.folder.origin() == self.run
        await client.stop(self.folder, force=False, only=pid if is_ours and pid else self.run)

    async def remove(self, *, force: bool = True) -> None:
        self._check_not_replaced()
        await (client.remove(self.folder) if force else in_thread(self.folder.remove))

    async def assign(self, name: str | None, given: VmOptions) -> Handle:
        from ...start.handover import assign

        with explained():
            folder = await assign(self.folder, name, given, self.secrets, self.policy)
        if name is None:
            return self
        named = LocalHandle(folder, self.run)
        named.secrets = self.secrets
        return named

    def _offered(self, rules: builtins.list[Rule]) -> builtins.list[Rule]:
        return [*self.policy.fit("allow", rules)] if self.policy else rules

    def _path_limits(self) -> builtins.list[Rule]:
        return [rule for rule in self.policy.offered.allow if rule.only] if self.policy else []

    async def _require_running(self) -> None:
        await self.wake()
        await client.require_running(self.folder)

    def _require_own(self) -> None:
        """Raise unless we may start this sandbox. A throwaway is its owner's alone."""
        self.folder.require()
        if (self.is_throwaway and not self.run) or not self.folder.config():
            raise self.folder.not_running()

    def _check_not_replaced(self) -> None:
        """Raise if another sandbox has the name by now.

        It is no error if this one is simply gone.
        """
        if self.folder.path.exists():
            self.folder.require()

    async def _resume_to_stop(self) -> None:
        with explained():
            await start_in(self.folder, Request({}, resume_only=True, purpose="stop"))

    def _discard_memory(self) -> None:
        with self.folder.locked(), suppress(FileNotFoundError):
            snapshots.remove(self.folder.paused)


def can_wake(folder: Folder, *, is_owner: bool = False) -> bool:
    return (is_owner or not folder.is_throwaway) and bool(folder.waking())


async def start_in(folder: Folder, request: Request) -> int:
    await _import_start()
    from ...start.run import start

    return await start(folder, request)


async def _import_start() -> None:
    """Import the builder in a thread. That takes long, and joining a sandbox does not need it."""
    await in_thread(partial(import_module, "keelvm.start.handover"))
