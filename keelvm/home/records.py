"""The JSON files of sandboxes and snapshots."""

import os
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from keelvm_build.host.files import sync

from ..errors import SandboxError
from ..vmm.machine import Machine

T = TypeVar("T")

FORMAT = 1


class Rule(Struct, frozen=True, omit_defaults=True):
    name: str
    route: tuple[str, int] | None = None  # Where to connect, in place of the name's own address.
    ca: str | None = None  # PEM, in place of the host's roots.

    def __str__(self) -> str:
        if not self.route:
            return self.name
        host, port = self.route
        return f"{self.name}={f'[{host}]' if ':' in host else host}:{port}"


class Config(Struct, kw_only=True):
    """`sandbox.json`: what a sandbox keeps from boot to boot. Disks go by their digests."""

    format: int = FORMAT
    image: str | None  # None if the persistent disk is the whole root.
    source: str | None = None  # The reference or the root disk that it was made from.
    kernel: str = "debian"  # Or "tuned", or a digest.
    harnesses: dict[str, str] = {}
    cpus: int = 1
    memory: int = 1 << 30
    disk_size: int = 256 << 30
    vmm: str = "auto"
    accel: str = "auto"
    privileged: bool = False
    net: str = "none"
    allow: list[Rule] = []
    secrets: dict[str, list[str]] = {}  # The hosts that each is for. Never its value.
    guest_init: str = "none"
    lifetime: float | None = None
    idle_timeout: float | None = None

    @property
    def has_image(self) -> bool:
        return self.image is not None

    def digests(self) -> set[str | None]:
        return {self.image, self.kernel, *self.harnesses.values()}


class Saved(Struct, kw_only=True):
    """`snapshot.json`: what it takes to run a saved machine again."""

    format: int = FORMAT
    config: Config
    machine: Machine
    sandbox: str
    created: float
    sizes: dict[str, int]
    forked: bool = False  # Its guest does not know yet that it is a copy.


class Run(Struct, kw_only=True):
    """`run.json`: the boot that is under way, or the last one."""

    vmm: str = "qemu"
    vmm_pid: int
    accel: str
    ready: bool = False
    saving: bool = False
    ends_at: float | None = None
    stopping: str | None = None  # Why.
    forced: bool = False  # It was told to stop, and had to be killed.


class _Versioned(Struct):
    format: int = FORMAT


def load(path: Path, kind: type[T]) -> T | None:
    try:
        data = path.read_bytes()
        version = (
            msgspec.json.decode(data, type=_Versioned).format if hasattr(kind, "format") else FORMAT
        )
        if version > FORMAT:
            raise SandboxError(f"{path} has format {version}, from a newer keelvm: upgrade it")
        return msgspec.json.decode(data, type=kind)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise SandboxError(f"{path} is damaged: {error}") from None


def save(path: Path, record: object, *, durable: bool = False) -> None:
    draft = path.with_suffix(f".draft{os.getpid()}")
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
    if durable:
        sync(draft)
    draft.replace(path)
    if durable:
        sync(path.parent)
