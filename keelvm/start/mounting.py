"""What a boot needs for its mounted folders."""

from keelvm_build import store
from keelvm_build.images import settings

from ..config import mounts
from ..config.generated import VmOptions
from ..errors import SandboxError
from ..home.records import Config
from ..vmm import virtiofs


def check(config: Config, given: VmOptions) -> None:
    """Raise for what cannot work beside them. A guest that has one cannot be saved."""
    conflicts = {
        "run under Firecracker, which has no device for it": config.vmm == "firecracker",
        "pause when it is idle": config.on_idle == "pause",
        "start warm": given.get("warm"),
    }
    for action, is_wanted in conflicts.items():
        if is_wanted:
            raise mounts.cannot(action)
    for mount in map(mounts.parse, config.mounts):
        mounts.check_unmoved(mount)


def are_there(config: Config) -> bool:
    try:
        check(config, {})
    except SandboxError:
        return False
    return True


def kernel_argument(config: Config) -> str:
    paths = (mounts.parse(text).guest.encode().hex() for text in config.mounts)
    return f"keelvm.mounts={','.join(paths)}"


def servers(config: Config) -> list[list[str]]:
    """The command of each one's virtiofsd."""
    image = store.path(config.image) if config.image else None
    default = settings.read_user(image if image and image.exists() else None, config.user)
    commands = []
    for mount in map(mounts.parse, config.mounts):
        uid, gid = default if mount.uid is None else (mount.uid, mount.uid)
        owner = uid, gid if mount.gid is None else mount.gid
        commands.append(virtiofs.command(mount.host, owner, read_only=not mount.is_writable))
    return commands
