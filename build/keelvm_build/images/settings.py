"""What a container image says besides its files, and where one of our images keeps that."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from harness_loader import image
from harness_loader.image import Defaults

from .. import disks
from ..host.tools import BuildError
from .tree import Tree

COMMANDS = ".keelvm/commands.json"
USERS = "etc/passwd"


class Check(Struct, omit_defaults=True):
    Test: list[str] | None = None
    Interval: int = 0  # Nanoseconds, as the next two. 0 is Docker's default.
    Timeout: int = 0
    StartPeriod: int = 0
    Retries: int = 0
    StartInterval: int = 0


class Settings(Struct, omit_defaults=True):
    """A container image's. The last three become its `Defaults`, and the rest is at COMMANDS."""

    Entrypoint: list[str] | None = None
    Cmd: list[str] | None = None
    Healthcheck: Check | None = None
    Shell: list[str] | None = None
    OnBuild: list[str] | None = None
    Volumes: dict[str, Any] | None = None
    ExposedPorts: dict[str, Any] | None = None
    StopSignal: str | None = None
    Env: list[str] | None = None
    User: str | None = None
    WorkingDir: str | None = None


def apply(tree: Tree, settings: Settings) -> Defaults:
    """Store an image's commands in its tree, and return its defaults for jobs."""
    commands = msgspec.json.encode(structs.replace(settings, Env=None, User=None, WorkingDir=None))
    if commands != b"{}" or tree.find(COMMANDS):
        tree.add_file(COMMANDS, commands)
    env = dict(pair.split("=", 1) for pair in settings.Env or () if "=" in pair)
    workdir = settings.WorkingDir and "/" + settings.WorkingDir.lstrip("/")
    try:
        return Defaults(env, settings.User or None, workdir or None)
    except ValueError as error:
        raise BuildError(f"the image's settings cannot be used: {error}") from None


def read(disk: Path) -> Settings:
    """The settings of one of our images, in the form that a container image has."""
    try:
        defaults = msgspec.json.decode(disks.read_file(disk, image.PATH) or b"{}", type=Defaults)
        settings = msgspec.json.decode(disks.read_file(disk, COMMANDS) or b"{}", type=Settings)
    except (ValueError, RecursionError) as error:
        raise BuildError(f"the image's settings in /.keelvm are damaged: {error}") from None
    env = [f"{name}={value}" for name, value in defaults.env.items()]
    return structs.replace(settings, Env=env, User=defaults.user, WorkingDir=defaults.workdir)


def read_user(disk: Path | None, chosen: str | None = None) -> tuple[int, int]:
    """The uid and the gid of `chosen` or else of the image's user. Root's for an unknown name."""
    user, _, group = (chosen or (disk and read(disk).User) or "0").partition(":")
    ids = int(user) if user.isdecimal() else 0, 0
    for line in disks.read_file(disk, USERS).decode(errors="replace").splitlines() if disk else ():
        name, _, uid, gid, *_ = [*line.split(":"), "", "", ""]
        if user in (name, uid) and uid.isdecimal() and gid.isdecimal():
            ids = int(uid), int(gid)
            break
    return ids[0], int(group) if group.isdecimal() else ids[1]
