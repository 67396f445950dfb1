"""Logs that a guest can fill. Each is two files, of which the older is replaced in turn."""

import os
from collections.abc import Generator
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


def read_end(path: Path, size: int) -> bytes:
    """The last `size` bytes, or all."""
    data = b""
    for candidate in (path, _older(path)):
        with suppress(FileNotFoundError), open(candidate, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - (wanted := size - len(data)), 0))
            data = file.read(wanted) + data
    return data


def follow(path: Path) -> Generator[bytes, None, None]:
    """Yield the whole lines that were added since the last item. This never waits or ends."""
    file, partial = None, b""
    try:
        while True:
            data = partial
            for candidate in (path,) if file else (_older(path), path):
                with suppress(FileNotFoundError):
                    newer = open(candidate, "rb")  # noqa: SIM115
                    if file and os.path.sameopenfile(file.fileno(), newer.fileno()):
                        newer.close()
                        continue
                    if file:  # It has become the older one, so it is complete.
                        with file:
                            data += file.read()
                    file = newer
            data += file.read() if file else b""
            end = data.rfind(b"\n") + 1
            partial = data[end:]
            yield data[:end]
    finally:
        if file:
            file.close()


def link(path: Path, other: Path) -> None:
    """Make `other` the same log."""
    path.touch()
    os.link(path, other)
    with suppress(FileNotFoundError):
        os.link(_older(path), _older(other))


def clear(path: Path) -> None:
    _older(path).unlink(missing_ok=True)
    path.write_bytes(b"")


def _older(path: Path) -> Path:
    return path.with_name(path.name + ".1")
