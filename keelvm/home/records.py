"""The JSON files of a sandbox's folder."""

from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from keelvm_build import cache

from ..errors import SandboxError

T = TypeVar("T")

FORMAT = 1


class Config(Struct, kw_only=True):
    """`sandbox.json`: what a sandbox keeps from boot to boot. Disks go by their digests."""

    format: int = FORMAT
    image: str
    harnesses: dict[str, str] = {}
    cpus: int = 1
    memory: int = 1 << 30
    disk_size: int = 256 << 30
    accel: str = "auto"


class Run(Struct, kw_only=True):
    """`run.json`: the boot that is under way, or the last one."""

    vmm_pid: int
    accel: str
    ready: bool = False
    forced: bool = False  # It was told to stop, and had to be killed.


class _Versioned(Struct):
    format: int = FORMAT


def load(path: Path, kind: type[T]) -> T | None:
    try:
        data = path.read_bytes()
        version = msgspec.json.decode(data, type=_Versioned).format if kind is Config else FORMAT
        if version > FORMAT:
            raise SandboxError(f"{path} has format {version}, from a newer keelvm: upgrade it")
        return msgspec.json.decode(data, type=kind)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise SandboxError(f"{path} is damaged: {error}") from None


def save(path: Path, record: object, *, durable: bool = False) -> None:
    draft = path.with_suffix(".draft")
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
    if durable:
        cache.sync(draft)
    draft.replace(path)
    if durable:
        cache.sync(path.parent)
