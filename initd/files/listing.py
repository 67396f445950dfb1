"""Describing files: one, a folder's, or those that match a pattern."""

import os
import re
import stat
from collections.abc import Generator
from contextlib import closing, suppress

from vsock_rpc.disk.walk import TYPES, Item, matcher, walk
from vsock_rpc.wire import frames
from vsock_rpc.wire.errors import Conflict, InvalidArgument
from vsock_rpc.wire.files import Glob, List, Listing, Status, Statuses
from vsock_rpc.wire.frames import Kind

from ..linux.accounts import Account
from ..threads import check_cancelled
from .transfers.downloads import Batches

_BATCH = 400  # Even with the longest paths and link targets, these fit one frame.
_MAGIC = re.compile(rb"[*?[]")

Paths = Generator[bytes, None, None]


def describe(path: bytes, *, follow: bool = False) -> Status:
    status = os.stat(path, follow_symlinks=follow)
    kind = TYPES.get(stat.S_IFMT(status.st_mode), "other")
    target = None
    if kind == "symlink":
        with suppress(PermissionError):  # As in /proc.
            target = os.readlink(path)
    return Status(
        path,
        kind,
        status.st_size,
        stat.S_IMODE(status.st_mode),
        status.st_uid,
        status.st_gid,
        status.st_mtime_ns,
        status.st_atime_ns,
        target,
    )


def list_batches(call: List, account: Account) -> Batches:
    with closing(walk(account.resolve(call.path), depth=call.depth, strict=False)) as items:
        yield from _batches(call, (item.path for _, item in items))


def glob_batches(call: Glob, account: Account) -> Batches:
    parts = [part for part in call.path.removeprefix(b"~/").split(b"/") if part]
    if parts.count(b"**") > 1 or len(parts) > 64:
        raise InvalidArgument("a pattern may have one ** and 64 parts")
    if parts[-1:] == [b"**"] and not call.path.endswith(b"/"):
        parts.append(b"*")
    home = call.path.startswith(b"~/")
    start = b"/" if call.path.startswith(b"/") else account.resolve(b"~" if home else b".")
    with closing(_glob(start, parts)) as paths:
        only_folders = call.path.endswith(b"/")
        yield from _batches(call, (p for p in paths if not only_folders or os.path.isdir(p)))


def _batches(call: Listing, paths: Paths) -> Batches:
    batch: list[Status] = []
    skip, last = call.skip, b""
    for path in paths:
        try:
            status = describe(path)
        except (FileNotFoundError, NotADirectoryError, PermissionError, ProcessLookupError):
            continue  # It has gone, or was a pattern's literal part and never there.
        if skip:
            skip, last = skip - 1, path
            continue
        if last != call.last:
            break
        batch.append(status)
        if len(batch) == _BATCH:
            yield [frames.encode(Kind.EVENT, Statuses(batch))]
            batch = []
    if skip or last != call.last:
        raise Conflict(f"{os.fsdecode(call.path)} changed while it was being listed")
    yield [frames.encode(Kind.EVENT, Statuses(batch))]


def _glob(path: bytes, parts: list[bytes]) -> Paths:
    """As in a shell, a wildcard does not match a leading dot, and ** follows no symlink."""
    if not parts:
        yield path
        return
    part, *rest = parts
    if not _MAGIC.search(part):
        yield from _glob(os.path.join(path, part), rest)
        return
    check_cancelled()
    if part == b"**":
        yield from _glob(path, rest)
        depth, wanted = None, _is_visible_folder
    else:
        depth, match = 1, matcher(part)

        def wanted(item: Item) -> bool:
            return bool(match(item.name)) and (part[:1] == b"." or item.name[:1] != b".")

    items = walk(path, depth=depth, skip=lambda item: not wanted(item), strict=False)
    with suppress(OSError), closing(items):  # What is not a readable folder has no matches.
        for _, item in items:
            yield from _glob(item.path, rest)


def _is_visible_folder(item: Item) -> bool:
    return item.name[:1] != b"." and item.is_dir(follow_symlinks=False)
