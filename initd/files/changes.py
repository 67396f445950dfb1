"""The short calls that change names and attributes. Each runs in a worker thread."""

import errno
import os
import shutil
import stat
from contextlib import closing, suppress

from vsock_rpc.disk.staging import make_parents, naming, temporary_name
from vsock_rpc.disk.walk import walk
from vsock_rpc.wire import files as wire
from vsock_rpc.wire.errors import os_error

from ..linux import accounts
from ..linux.accounts import Account
from .transfers import trees


def mkdir(call: wire.Mkdir, account: Account) -> None:
    path = account.resolve(call.path)
    if call.parents:
        make_parents(path)
    try:
        os.mkdir(path, 0o777 if call.mode is None else call.mode)
    except OSError:
        if not (call.exist_ok and os.path.isdir(path)):
            raise
    else:
        if call.mode is not None:
            os.chmod(path, call.mode)  # Whatever the umask.


def remove(call: wire.Remove, account: Account) -> None:
    path = account.resolve(call.path)
    # These are mistakes: an empty variable before a slash, or a path that only passes through.
    if call.recursive and os.path.basename(call.path.rstrip(b"/")) in (b"", b".", b".."):
        raise os_error(errno.EINVAL, "remove", path, "Refusing to remove /, . or ..")
    try:
        _remove(path, recursive=call.recursive)
    except FileNotFoundError:
        if not call.missing_ok:
            raise


def rename(call: wire.Rename, account: Account) -> None:
    source, target = account.resolve(call.path), account.resolve(call.to)
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _move_across(source, target)


def copy(call: wire.Copy, account: Account) -> None:
    trees.copy(account.resolve(call.path), account.resolve(call.to))


def symlink(call: wire.Symlink, account: Account) -> None:
    with naming(path := account.resolve(call.path)):
        os.symlink(call.target, path)


def set_attributes(call: wire.SetAttributes, account: Account) -> None:
    path = account.resolve(call.path)
    if call.chown is not None:
        os.chown(path, *accounts.parse_owner(call.chown))
    if call.mode is not None:
        os.chmod(path, call.mode)
    if call.atime_ns is not None or call.mtime_ns is not None:
        old = os.stat(path)
        atime = old.st_atime_ns if call.atime_ns is None else call.atime_ns
        mtime = old.st_mtime_ns if call.mtime_ns is None else call.mtime_ns
        with naming(path):
            os.utime(path, ns=(atime, mtime))
    for name, value in call.xattrs.items():
        if value is None:
            os.removexattr(path, name)
        else:
            os.setxattr(path, name, value)


def _remove(path: bytes, *, recursive: bool) -> None:
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
    elif recursive:
        shutil.rmtree(path)
    else:
        os.rmdir(path)


def _move_across(source: bytes, target: bytes) -> None:
    """The source goes only once its copy is whole, on disk and in place."""
    source = source.rstrip(b"/")
    if os.path.ismount(source):
        raise os_error(errno.EBUSY, "rename", source)
    os.stat(folder := os.path.dirname(target.rstrip(b"/")))
    draft = os.path.join(folder, temporary_name())
    try:
        try:
            trees.copy(source, draft, follow=False)
            _copy_attributes(source, draft)
            os.rename(draft, target)
        except OSError as error:
            error.filename, error.filename2 = source, target
            raise
    finally:
        with suppress(FileNotFoundError):
            _remove(draft, recursive=True)
    os.sync()
    _remove(source, recursive=True)


def _copy_attributes(source: bytes, target: bytes) -> None:
    def copy_one(path: bytes) -> None:
        status, twin = os.lstat(path), target + path[len(source) :]
        if not stat.S_ISSOCK(status.st_mode):
            with suppress(PermissionError):  # As with mv, the copy is then the mover's own.
                os.chown(twin, status.st_uid, status.st_gid, follow_symlinks=False)
                shutil.copystat(path, twin, follow_symlinks=False)

    copy_one(source)
    if stat.S_ISDIR(os.lstat(source).st_mode):
        with closing(walk(source)) as items:
            for _, item in items:
                copy_one(item.path)
