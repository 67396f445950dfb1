"""Turning a command into a running process. All of it may block, so it runs in a thread."""

import errno
import os
import stat
from collections.abc import Mapping, Sequence

from vsock_rpc.wire.errors import InvalidArgument, LimitExceeded, os_error
from vsock_rpc.wire.jobs import Command

from ..linux import accounts, mount_views, pid_namespace, syscalls
from ..linux.accounts import Account
from .stdio import Stdio

# The kernel's limits: for one string, and for all with the usual 8 MiB stack.
MAX_ARGUMENT = (128 << 10) - 1
MAX_ARGUMENTS = 2 << 20

_PATH = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

Env = Mapping[bytes, bytes]


def check(command: Command) -> None:
    if bool(command.argv) == (command.shell is not None):
        raise InvalidArgument("a command is either a non-empty argv or a shell string")
    check_env(command.env)
    strings = [*command.argv, command.shell or b"", command.workdir or b"", *_pairs(command.env)]
    if any(b"\0" in item for item in strings):
        raise InvalidArgument("a command, its arguments and its workdir cannot hold a NUL byte")
    if max(map(len, strings)) > MAX_ARGUMENT or sum(map(len, strings)) > MAX_ARGUMENTS:
        raise LimitExceeded(
            f"arguments and environment may be {MAX_ARGUMENT} bytes each and {MAX_ARGUMENTS} "
            "in all; send larger input through stdin or a file"
        )


def check_env(env: Env) -> None:
    for name, value in env.items():
        if not name or b"=" in name or b"\0" in name + value:
            raise InvalidArgument(f"bad environment variable {os.fsdecode(name[:64])!r}")


def base_env(image: Mapping[str, str], folders: Sequence[str]) -> Env:
    """The image's environment, with the harnesses' folders first in PATH."""
    env = {name.encode(): value.encode() for name, value in image.items()}
    path = [*(folder.encode() for folder in folders), env.get(b"PATH", _PATH)]
    return {**env, b"PATH": b":".join(path)}


def launch(
    command: Command, shared_env: Env, stdio: Stdio, cgroup: int | None
) -> tuple[int, Account]:
    account = accounts.lookup(command.user)
    env = {**_login_env(account, command), **shared_env, **command.env}
    with (
        mount_views.as_jobs_see_it(),
        pid_namespace.for_children(),
        stdio.open(account) as streams,
        # Only the real ids change here: entering the cgroup takes root's effective ones.
        # The child then makes its real ids effective, before it does anything else.
        account.acting(real=True),
    ):
        workdir = _workdir(account, command.workdir)
        search = env[b"PATH"].split(b":")
        argv = command.argv or [_shell(search, workdir), b"-c", command.shell or b""]
        program = _find(argv[0], search, workdir)
        return syscalls.posix_spawn(program, argv, _pairs(env), workdir, streams, cgroup), account


def _pairs(env: Env) -> list[bytes]:
    return [b"%s=%s" % pair for pair in env.items()]


def _login_env(account: Account, command: Command) -> Env:
    env = {
        b"HOME": account.home,
        b"USER": account.name,
        b"LOGNAME": account.name,
        b"SHELL": account.shell,
        b"LANG": b"C.UTF-8",
    }
    if command.tty:
        env[b"TERM"] = b"xterm-256color"
    return env


def _workdir(account: Account, asked: bytes | None) -> bytes:
    path = account.resolve(asked or b".")
    # Checked here because posix_spawn's errno does not say which of its steps failed.
    try:
        is_folder = stat.S_ISDIR(os.stat(path).st_mode)
    except OSError as error:
        raise os_error(error.errno or errno.EIO, "chdir", path) from None
    if not is_folder or not os.access(path, os.X_OK):
        raise os_error(errno.EACCES if is_folder else errno.ENOTDIR, "chdir", path)
    return path


def _shell(search: list[bytes], workdir: bytes) -> bytes:
    # The usual places too, so that a string command survives a PATH of the caller's own.
    search = [*search, b"/usr/bin", b"/bin"]
    try:
        return _find(b"bash", search, workdir)
    except OSError:
        return _find(b"sh", search, workdir)


def _find(name: bytes, search: list[bytes], workdir: bytes) -> bytes:
    if b"/" in name:
        return name
    failure = errno.ENOENT
    for folder in search:
        path = b"%s/%s" % (folder if folder[:1] == b"/" else workdir + b"/" + folder, name)
        if os.access(path, os.F_OK) and not os.path.isdir(path):
            if os.access(path, os.X_OK):
                return path
            failure = errno.EACCES
    raise os_error(failure, "exec", name)
