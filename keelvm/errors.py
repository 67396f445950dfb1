"""What can go wrong on the host."""

from collections.abc import Sequence
from importlib.util import find_spec

from vsock_rpc import GuestLost


class SandboxError(Exception):
    """A sandbox could not be made, started, stopped or removed."""


class NoSuchSandbox(SandboxError, LookupError):
    """No sandbox has this name."""


class AlreadyRunning(SandboxError):
    """The sandbox is running, and two VMs must never write one disk."""


class NotRunning(SandboxError):
    """The sandbox exists, but is stopped."""


class SandboxRemoved(NoSuchSandbox, NotRunning, GuestLost):
    """A handle's sandbox has been removed. Programs catch this by any of its three bases."""


class BootError(SandboxError):
    """The VM did not become ready. The message has the reason and the console's last lines."""


class NoSuchSnapshot(SandboxError, LookupError):
    """No snapshot has this name."""


class CannotRestore(SandboxError):
    """Saved memory cannot be loaded here. Nothing is lost, and `cold=True` boots the disk."""


class RepoError(SandboxError):
    """A repository could not be put into a sandbox, or its work could not be taken back."""


class DesktopError(SandboxError):
    """The guest has no desktop, or a program of its desktop has failed."""


class NotOffered(SandboxError):
    """A server's client has asked for what the operator does not offer."""


class HostLost(SandboxError, GuestLost):
    """A remote host does not answer. The call may or may not have taken effect."""


def require_extra(feature: str, extra: str, packages: Sequence[str]) -> None:
    """Raise unless the packages of one of our extras are installed."""
    modules = (name.replace("-", "_").replace("pillow", "PIL") for name in packages)
    if not all(map(find_spec, modules)):
        command = f"pip install {' '.join(packages)}"
        raise SandboxError(f"{feature} needs the packages of keelvm's extra `{extra}`: {command}")


def cannot_restore(title: str, reason: str) -> CannotRestore:
    offer = (
        "Nothing is lost. To boot its disk and give up its jobs, start it with --cold (cold=True)."
    )
    return CannotRestore(f"the memory of {title} cannot be restored: {reason}\n{offer}")
