"""The JSON files of sandboxes and snapshots."""

import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from keelvm_build import architectures
from keelvm_build.host.files import sync

from ..config.generated import StoredOptions
from ..errors import SandboxError
from ..vmm.machine import MEMORY, Accel, Machine, VmmName
from . import migrations

T = TypeVar("T")

FORMAT = 3  # Of sandboxes and snapshots. `migrations` has what came before.


class Config(StoredOptions, kw_only=True):
    """`sandbox.json`: what a sandbox keeps from boot to boot."""

    format: int = FORMAT
    source: str | None = None  # What it was made from: an image's name or reference, or a disk.
    image_name: str | None = None  # For listings, if its image was given as a file.
    parent: str | None = None  # The snapshot or the sandbox that it is a copy of.
    pending: dict[str, Any] = {}  # Fields, as in JSON, that take these values at its next boot.

    def with_fields(self, fields: Mapping[str, object]) -> "Config":
        """A copy with these fields replaced, which are given in their JSON form."""
        return msgspec.convert(msgspec.to_builtins(self) | {**fields}, Config)

    @property
    def at_next_boot(self) -> "Config":
        return self.with_fields(self.pending | {"pending": {}}) if self.pending else self

    @property
    def architecture(self) -> architectures.Arch:
        return architectures.choose(self.arch)

    @property
    def has_image(self) -> bool:
        """False if the persistent disk is the whole root."""
        return self.image is not None

    @property
    def has_gateway(self) -> bool:
        """dockerd and its containers would not notice one that came with a later rule."""
        return bool(self.allow or self.secrets or (self.docker and self.net == "none"))

    @property
    def is_privileged(self) -> bool:
        return self.privileged or self.docker

    def digests(self) -> set[str | None]:
        both = self, self.at_next_boot
        return {d for one in both for d in (one.image, one.kernel, *one.harnesses.values())}


class Lease(Struct, kw_only=True, frozen=True):
    """`lease.json`: how a sandbox ends that no process here owns. The file's time is its deadline.

    The supervisor keeps that deadline, with or without the server that renews it.
    """

    seconds: float  # The term, from each renewal and from each start.
    pauses: bool = False  # At the deadline. Otherwise it stops.
    wakes: bool = False  # Whether a call then resumes it.
    kept: float | None = None  # Seconds from the deadline until a sweep deletes it.


class Waking(Struct, kw_only=True):
    """What a sandbox that has paused itself when idle goes on with, at the next call."""

    lifetime: float | None  # What was left of it.
    ports: list[str]
    origin: int  # As in `RunState`.


class SavedMachine(Struct, kw_only=True):
    """`snapshot.json`: what it takes to run a saved machine again."""

    format: int = FORMAT
    config: Config
    machine: Machine
    sandbox: str
    created: float
    sizes: dict[str, int]
    forked: bool = False  # Its guest does not know yet that it is a copy.
    wakes: Waking | None = None
    dropped: list[str] = []  # What its import has left out, as flags.
    labels: dict[str, str] = {}  # The snapshot's own.
    was_stopped: bool = False

    @property
    def has_memory(self) -> bool:
        """False if it can only boot: its sandbox was stopped, or its import has dropped that."""
        return MEMORY in self.sizes or not (self.dropped or self.was_stopped)


class RunState(Struct, kw_only=True):
    """`run.json`: the boot that is under way, or the last one."""

    vmm: VmmName = "qemu"
    vmm_pid: int
    accel: Accel
    ready: bool = False
    saving: bool = False
    ends_at: float | None = None
    ports: list[str] = []  # As published, with the host's ports that were picked.
    origin: int | None = None  # After a restore or a wake: the supervisor that began this run.
    stopping: str | None = None  # Why.
    forced: bool = False  # It was told to stop, and had to be killed.
    visitor: str | None = None  # The id of the visit that it runs for.
    protocol: int = 0  # The version of the control requests that its supervisor takes.


class _Versioned(Struct):
    format: int = 1


def load(path: Path, kind: type[T], *, newest: int = FORMAT) -> T | None:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise SandboxError(f"{path} is damaged: it is not a regular file")
        data = path.read_bytes()
        if not hasattr(kind, "format"):
            return msgspec.json.decode(data, type=kind)
        if (version := msgspec.json.decode(data, type=_Versioned).format) > newest:
            raise SandboxError(f"{path} has format {version}, from a newer keelvm: upgrade it")
        if version < FORMAT and kind in (Config, SavedMachine):
            data = _upgraded(data, kind, version)
        return msgspec.json.decode(data, type=kind)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise SandboxError(f"{path} is damaged: {error}") from None


def _upgraded(data: bytes, kind: type, version: int) -> bytes:
    msgspec.json.decode(data, type=kind)  # So that a migration meets only well-formed records.
    record = msgspec.json.decode(data)
    config = record if kind is Config else record["config"]
    migrations.upgrade_config(config, version)
    record["format"] = config["format"] = FORMAT
    return msgspec.json.encode(record)


def save(path: Path, record: object, *, durable: bool = False, time: float | None = None) -> None:
    draft = path.with_suffix(f".draft{os.getpid()}")
    try:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
        if time is not None:
            os.utime(draft, (time, time))
        if durable:
            sync(draft)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    if durable:
        sync(path.parent)
