"""Logs that a guest can fill. Each is two files, of which the older is replaced in turn."""

from contextlib import suppress
from pathlib import Path


def append(path: Path, data: bytes, limit: int) -> None:
    with suppress(OSError):  # A full disk costs the log, and not the VM.
        if path.exists() and path.stat().st_size > limit:
            path.replace(_older(path))
        with open(path, "ab") as file:
            file.write(data)


def read(path: Path) -> bytes:
    return b"".join(file.read_bytes() for file in (_older(path), path) if file.exists())


def clear(path: Path) -> None:
    _older(path).unlink(missing_ok=True)
    path.write_bytes(b"")


def _older(path: Path) -> Path:
    return path.with_name(path.name + ".1")
