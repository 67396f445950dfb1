"""Users, read from the guest's files: `pwd` and `grp` would load libraries from its root."""

import errno
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache
from typing import NamedTuple, TypeVar

from vsock_rpc.wire.errors import UnknownUser, os_error

from .. import threads
from . import syscalls
from .fds import read_file

T = TypeVar("T")

_MAX_ID = (1 << 32) - 2


class Account(NamedTuple):
    name: bytes
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: bytes
    shell: bytes

    def resolve(self, path: bytes) -> bytes:
        """Make a path absolute. Relative ones start at the image's workdir, or else at home."""
        if not path:
            raise os_error(errno.ENOENT, "open", path)
        if path.startswith(b"/"):
            return path
        bases = _Defaults.workdir, self.home
        if path == b"~" or path.startswith(b"~/"):
            bases, path = (b"", self.home), path[2:]
        base = next((base for base in bases if base and os.path.isdir(base)), b"/")
        path = b"" if path == b"." else path
        return base.rstrip(b"/") + b"/" + path if path else base

    def acting(self, *, real: bool) -> AbstractContextManager[None]:
        """Give this thread the account's ids: real ones to spawn, effective ones for files."""
        ours = os.geteuid(), os.getegid()
        if (self.uid, self.gid) == ours and (self.uid or self.groups == tuple(os.getgroups())):
            return nullcontext()
        return syscalls.thread_ids(self.uid, self.gid, self.groups, real=real)


class _Defaults:
    """The image's, but for a `user` that the host has set."""

    image_user: str | None = None
    user: str | None = None
    account: Account | None = None
    workdir = b""


def set_defaults(user: str | None, workdir: str | None) -> None:
    _Defaults.user = _Defaults.image_user = user
    _Defaults.workdir = (workdir or "").encode()
    with suppress(OSError):  # Then a call as root has no ids to change.
        os.setgroups(lookup("0").groups)
    with suppress(UnknownUser):
        _Defaults.account = lookup(user)


def set_default_user(user: str | None) -> None:
    """None is the image's. Raises `UnknownUser`."""
    _Defaults.account = lookup(user or _Defaults.image_user or str(os.geteuid()))
    _Defaults.user = user or _Defaults.image_user


def image_user() -> str | None:
    """What a call has to give as its user to get the image's, whatever the default is."""
    is_default = _Defaults.user == _Defaults.image_user
    return None if is_default else _Defaults.image_user or str(os.geteuid())


def lookup(spec: str | None) -> Account:
    """`spec` is USER[:GROUP], each a name or a number. None means the image's user, or ours."""
    try:
        chosen = _Defaults.user if spec is None else spec
        return _lookup(chosen, _version("/etc/passwd"), _version("/etc/group"))
    except UnknownUser:
        if spec is None and _Defaults.account:  # A job has removed /etc/passwd.
            return _Defaults.account
        raise


async def run_as(user: str | None, work: Callable[[Account], T]) -> T:
    """Do blocking work, for all of which the kernel checks that user's permissions."""

    def acting() -> T:
        account = lookup(user)
        with account.acting(real=False):
            return work(account)

    return await threads.run(acting)


def parse_owner(spec: str) -> tuple[int, int]:
    """USER, USER:GROUP or :GROUP as `chown` takes them, with -1 for what stays as it is."""
    user, _, group = spec.partition(":")
    return int(_user_row(user)[2]) if user else -1, _group_id(group) if group else -1


def _group_id(name: str) -> int:
    for row in _rows("/etc/group", 4):
        if row[0] == name.encode():
            return int(row[2])
    return _number(name, "group", "/etc/group")


@lru_cache(maxsize=32)
def _lookup(spec: str | None, *versions: object) -> Account:
    user, _, group = (f"{os.geteuid()}:{os.getegid()}" if spec is None else spec).partition(":")
    name, _, uid, gid, _, home, shell = _user_row(user)
    primary = _group_id(group) if group else int(gid)
    rows = [] if spec and group else _rows("/etc/group", 4)  # As in Docker, a given one is all.
    others = {int(row[2]) for row in rows if name in row[3].split(b",")}
    groups = tuple(sorted({primary, *others}))
    return Account(name, int(uid), primary, groups, home or b"/", shell or b"/bin/sh")


def _user_row(user: str) -> list[bytes]:
    rows = [row for row in _rows("/etc/passwd", 7) if _is_id(row[3])]
    for row in rows:
        if row[0] == user.encode():
            return row
    uid = b"%d" % (0 if user == "root" else _number(user, "user", "/etc/passwd"))
    for row in rows:
        if row[2] == uid:
            return row
    # Group 0, as in Docker. Images that run under any uid make their folders writable by it.
    return [b"root" if uid == b"0" else uid, b"", uid, b"0", b"", b"", b""]


def _number(text: str, kind: str, path: str) -> int:
    if _is_id(text.encode()):
        return int(text)
    raise UnknownUser(f"no {kind} {text!r} in the guest's {path}")


def _is_id(text: bytes) -> bool:
    return text.isdigit() and len(text) <= 10 and int(text) <= _MAX_ID


def _rows(path: str, width: int) -> list[list[bytes]]:
    try:
        lines = read_file(path).splitlines()
    except OSError:
        return []  # Root must still get in to repair a broken file.
    rows = (line.split(b":") for line in lines)
    return [row for row in rows if len(row) == width and _is_id(row[2])]


def _version(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
