"""The system calls that `os` lacks, as thin wrappers that raise `OSError`."""

import fcntl
import os
import socket
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

# cffi's backend parses C types by itself, which keeps pycparser out of the guest.
import _cffi_backend

from initd.linux.numbers import NUMBERS
from vsock_rpc.wire.errors import os_error

MS_RDONLY = 0x1
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_REMOUNT = 0x20
MS_NOSYMFOLLOW = 0x100
MS_NOATIME = 0x400
MS_BIND = 0x1000
MS_MOVE = 0x2000
MS_REC = 0x4000

CLONE_FS = 0x200  # A thread's root and working folder.
CLONE_NEWCGROUP = 0x2000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000
RB_AUTOBOOT = 0x01234567
RB_DISABLE_CAD = 0

_SYS_SETGROUPS, _SYS_SETRESUID, _SYS_SETRESGID, _SYS_FINIT_MODULE = NUMBERS[os.uname().machine]
_SYS_FSOPEN = 430
_SYS_FSCONFIG = 431
_SYS_FSMOUNT = 432
_SYS_FACCESSAT2 = 439
_AT_EMPTY_PATH_EACCESS = 0x1000 | 0x200
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_FSCONFIG_CMD_CREATE = 6
_PR_CAPBSET_DROP = 24
_PR_SET_CHILD_SUBREAPER = 36
_CAPABILITY_VERSION_3 = 0x20080522
_MNT_DETACH = 2
_SO_ATTACH_FILTER = 26
_SIOCGSKNS = 0x894C

_POSIX_SPAWN_RESETIDS = 0x01
_POSIX_SPAWN_SETSIGDEF = 0x04
_POSIX_SPAWN_SETSIGMASK = 0x08
_POSIX_SPAWN_SETSID = 0x80
_POSIX_SPAWN_SETCGROUP = 0x100

_ffi: Any = _cffi_backend.FFI()
_libc: Any = _cffi_backend.load_library(None, 0)


@cache
def _function(name: str, *kinds: type) -> Any:
    """Each argument is an integer or a pointer, and takes one register whatever its C type."""
    words = ",".join("long" if issubclass(kind, int) else "void*" for kind in kinds)
    return _libc.load_function(_ffi.typeof(f"int(*)({words})"), name)


def _call(name: str, *args: object, path: str | bytes | None = None) -> int:
    result: int = _function(name, *map(type, args))(*args)
    if result == -1:
        raise OSError(_ffi.errno, os.strerror(_ffi.errno), path)
    return result


def _syscall(number: int, *args: object) -> int:
    return _call("syscall", number, *args, *[0] * (5 - len(args)))


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = [os.fsencode(name) for name in (source, target, kind)]
    _call("mount", *names, flags, os.fsencode(options), path=target)


def detach(target: str) -> None:
    _call("umount2", os.fsencode(target), _MNT_DETACH, path=target)


def unshare(flags: int) -> None:
    _call("unshare", flags)


def set_pid_namespace(fd: int) -> None:
    """For this thread's later children."""
    _call("setns", fd, CLONE_NEWPID)


def open_network_namespace() -> int:
    """This thread's. Under the seal, the links in /proc lead nowhere."""
    with socket.socket(socket.AF_UNIX) as sock:
        return fcntl.ioctl(sock, _SIOCGSKNS)


@contextmanager
def network_namespace(fd: int | None) -> Iterator[None]:
    """Enter it, if it is given, and in any case return afterwards. For this thread alone."""
    before = open_network_namespace()
    try:
        _call("setns", fd or before, CLONE_NEWNET)
        yield
    finally:
        _call("setns", before, CLONE_NEWNET)
        os.close(before)


def attach_filter(sock: socket.socket, program: Sequence[tuple[int, int, int, int]]) -> None:
    """Have a socket get only the packets that a classic BPF program keeps."""
    code = _ffi.new("char[]", b"".join(struct.pack("HBBI", *row) for row in program))
    header = struct.pack("HP", len(program), int(_ffi.cast("long", code)))
    sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, header)


def drop_from_bounding_set(capability: int) -> None:
    _call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)


def keep_capabilities(numbers: Iterable[int]) -> None:
    """Give up all others, as permitted and as effective ones."""
    high, low = divmod(sum(1 << number for number in numbers), 1 << 32)
    header = _ffi.new("unsigned[]", [_CAPABILITY_VERSION_3, 0])
    _call("capset", header, _ffi.new("unsigned[]", [low, low, 0, high, high, 0]))


def open_detached(kind: str) -> int:
    """A descriptor on a new filesystem that is attached nowhere, so no one else sees it."""
    context = _syscall(_SYS_FSOPEN, kind.encode(), 1)
    try:
        _syscall(_SYS_FSCONFIG, context, _FSCONFIG_CMD_CREATE)
        return _syscall(_SYS_FSMOUNT, context, 1)
    finally:
        os.close(context)


def load_module(fd: int) -> None:
    _syscall(_SYS_FINIT_MODULE, fd, b"")


def reboot(command: int) -> None:
    _call("reboot", command)


def filesystem_magic(fd: int) -> int:
    status = _ffi.new("long[16]")
    _call("fstatfs", fd, status)
    return int(status[0])


def sync_filesystem(fd: int) -> None:
    _call("syncfs", fd)


def inotify_init() -> int:
    return _call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)


def inotify_add_watch(fd: int, path: bytes, mask: int) -> int:
    return _call("inotify_add_watch", fd, path, mask, path=path)


def inotify_rm_watch(fd: int, watch: int) -> None:
    _call("inotify_rm_watch", fd, watch)


def reuse_large_buffers() -> None:
    """By default malloc maps and unmaps each one, and the page faults cost more than the I/O."""
    _call("mallopt", _M_MMAP_THRESHOLD, 2 << 20)
    _call("mallopt", _M_TRIM_THRESHOLD, 4 << 20)
    _call("mallopt", _M_ARENA_MAX, 1)


def return_free_memory() -> None:
    _call("malloc_trim", 0)


def become_subreaper() -> None:
    _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


@contextmanager
def thread_ids(uid: int, gid: int, groups: Sequence[int], *, real: bool) -> Iterator[None]:
    """Change the real, or else the effective, ids of this thread alone.

    libc's own wrappers would change every thread's.
    """

    def switch(uid: int, gid: int, groups: Sequence[int]) -> None:
        _syscall(_SYS_SETGROUPS, len(groups), _ffi.new("unsigned[]", list(groups)))
        _syscall(_SYS_SETRESGID, *((gid, -1) if real else (-1, gid)), -1)
        _syscall(_SYS_SETRESUID, *((uid, -1) if real else (-1, uid)), -1)

    before = os.geteuid(), os.getegid(), os.getgroups()
    try:
        switch(uid, gid, groups)
        yield
    finally:
        if before[0] == 0:  # Anyone else was refused the first step, and changed nothing.
            _syscall(_SYS_SETRESUID, -1, 0, -1)
            switch(*before)


class own_ids:
    """Inside `thread_ids(real=False)`, take our own effective user back for a moment."""

    def __enter__(self) -> None:
        self._theirs, self._ours = os.geteuid(), os.getuid()
        if self._theirs != self._ours:
            _syscall(_SYS_SETRESUID, -1, self._ours, -1)

    def __exit__(self, *exc_info: object) -> None:
        if self._theirs != self._ours:
            _syscall(_SYS_SETRESUID, -1, self._theirs, -1)


def check_writable(fd: int) -> None:
    """Unlike an open for writing, this does not make an overlay copy the file up."""
    _syscall(_SYS_FACCESSAT2, fd, b"", os.W_OK, _AT_EMPTY_PATH_EACCESS)


def posix_spawn(
    program: bytes,
    argv: Sequence[bytes],
    env: Sequence[bytes],
    workdir: bytes,
    stdio: Sequence[int] | bytes,
    cgroup: int | None,
) -> int:
    """Start a program in a new session, under this thread's real ids, with default signals.

    `stdio` is three descriptors, or the path of a terminal, which becomes the controlling one.
    """

    def step(name: str, *args: object) -> None:
        if errno := _call(name, *args):
            raise os_error(errno, "exec", program)

    attributes, actions, pid = _ffi.new("long[64]"), _ffi.new("long[16]"), _ffi.new("int*")
    flags = _POSIX_SPAWN_RESETIDS | _POSIX_SPAWN_SETSID
    flags |= _POSIX_SPAWN_SETSIGDEF | _POSIX_SPAWN_SETSIGMASK
    step("posix_spawnattr_init", attributes)
    step("posix_spawnattr_setsigdefault", attributes, b"\xff" * 128)
    if cgroup is not None:
        flags |= _POSIX_SPAWN_SETCGROUP
        step("posix_spawnattr_setcgroup_np", attributes, cgroup)
    step("posix_spawnattr_setflags", attributes, flags)
    step("posix_spawn_file_actions_init", actions)
    try:
        if isinstance(stdio, bytes):
            step("posix_spawn_file_actions_addopen", actions, 0, stdio, os.O_RDWR, 0)
            stdio = (0, 0, 0)
        for target, source in enumerate(stdio):
            step("posix_spawn_file_actions_adddup2", actions, source, target)
        # Now and not at exec, or /proc/self/fd/N as a workdir would be a folder of ours.
        step("posix_spawn_file_actions_addclosefrom_np", actions, 3)
        step("posix_spawn_file_actions_addchdir_np", actions, workdir)
        # The arrays hold bare pointers, so the lists must stay alive through the call.
        strings = [[_ffi.new("char[]", item) for item in items] for items in (argv, env)]
        arrays = [_ffi.new("char*[]", [*items, _ffi.NULL]) for items in strings]
        step("posix_spawn", pid, program, actions, attributes, *arrays)
        return int(pid[0])
    finally:
        step("posix_spawn_file_actions_destroy", actions)
