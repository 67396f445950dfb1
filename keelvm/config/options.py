"""Every VM option, declared once.

An option's flag, its key in a config file, its checks, its field in `sandbox.json` and in a
listing all follow from its row in `OPTIONS`. After changing a row, run `make generate`.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, cast

from ..errors import SandboxError
from . import kinds
from .kinds import MIB, Kind

M = TypeVar("M", bound=Mapping[str, object])

NO_DEFAULT = object()


class Option(NamedTuple):
    name: str
    kind: Kind
    # "hardware": the sandbox remembers it, and saved memory can be loaded only if it is unchanged.
    # "setting": the sandbox remembers it, and it may change at a resume.
    # "start": it applies to one start.
    scope: Literal["hardware", "setting", "start"]
    # What of the host's it names. A server's client uploads "a file", gets "access" to a folder, a
    # port, a network or a secret only within the server's policy, and has snapshots of its own.
    names: Literal["nothing", "a file", "access", "a snapshot"]
    help: str
    default: object = None  # In the stored form. Records that lack the option get it too.
    flag: str | None = None  # If it is not the name.
    listed: bool = True  # Whether `SandboxInfo` shows it, if it is stored.
    short: str | None = None  # The letter of its short flag.

    @property
    def long_flag(self) -> str:
        return f"--{self.flag or self.name.replace('_', '-')}"

    def as_flags(self, stored: object) -> list[str]:
        """How a user would give that value."""
        listed = self.kind.to_listed(stored)
        values = listed if isinstance(listed, list) else [listed]
        return [
            self.long_flag if value is True else f"{self.long_flag} {value}" for value in values
        ]

    @property
    def is_stored(self) -> bool:
        return self.scope != "start" and self.kind.stored is not None

    @property
    def is_listed(self) -> bool:
        return self.is_stored and self.listed


OPTIONS = (
    Option(
        "image",
        kinds.IMAGE,
        "hardware",
        "a file",
        "The root filesystem. By default, Debian 13 with pip, npm and gcc, which minimal lacks.",
        default=NO_DEFAULT,
    ),
    Option(
        "root_disk",
        kinds.ROOT_DISK,
        "hardware",
        "a file",
        "Boot a copy of this ext4, with no image.",
    ),
    Option(
        "harnesses", kinds.HARNESSES, "hardware", "a file", "Harness disks to mount.", {}, "harness"
    ),
    Option("kernel", kinds.KERNEL, "hardware", "a file", "The kernel to boot.", "debian"),
    Option(
        "arch",
        kinds.one_of("amd64", "arm64"),
        "hardware",
        "nothing",
        "The guest's architecture. By default the host's. The other one is emulated.",
        "amd64",  # Only that of a released keelvm's records.
    ),
    Option("cpus", kinds.whole_number(1, 255), "hardware", "nothing", "The number of CPUs.", 1),
    Option(
        "memory", kinds.size(192 * MIB, 1 << 40), "hardware", "nothing", "The guest's RAM.", 1 << 30
    ),
    Option(
        "disk_size",
        kinds.size(256 * MIB, 8 << 40),
        "hardware",
        "nothing",
        "The size of the persistent disk, which is sparse.",
        256 << 30,
    ),
    # A listing shows what these two came to in the running VM. `check_restorable` holds them
    # against saved memory.
    Option(
        "vmm",
        kinds.one_of("auto", "qemu", "firecracker"),
        "setting",
        "nothing",
        "The virtual machine monitor.",
        "auto",
        listed=False,
    ),
    Option(
        "accel",
        kinds.one_of("auto", "kvm", "tcg"),
        "setting",
        "nothing",
        "Hardware virtualization (kvm) or emulation (tcg).",
        "auto",
        listed=False,
    ),
    Option(
        "privileged",
        kinds.SWITCH,
        "hardware",
        "nothing",
        "Lift the seal, so that root can do anything in the guest.",
        False,
    ),
    Option(
        "docker",
        kinds.SWITCH,
        "hardware",
        "nothing",
        "Run dockerd in the guest, and wait until it is ready. This lifts the seal.",
        False,
    ),
    Option(
        "mounts",
        kinds.MOUNTS,
        "hardware",
        "access",
        "Folders of the host that the guest sees live. They are read-only without :rw.",
        [],
        "mount",
        short="v",
    ),
    Option("net", kinds.NIC, "hardware", "access", "Give the guest a network card.", "none"),
    Option(
        "allow",
        kinds.RULES,
        "setting",
        "access",
        "Names, or NAME:PORT, that the guest may reach.",
        [],
    ),
    Option(
        "host_proxy",
        kinds.SWITCH,
        "setting",
        "access",
        "Have the gateway go by your $HTTPS_PROXY and $NO_PROXY.",
        False,
    ),
    Option(
        "secrets",
        kinds.SECRETS,
        "setting",
        "access",
        "Your $NAME, which the gateway puts into requests to HOST. The guest never sees it.",
        {},
        "secret",
    ),
    Option(
        "guest_init",
        kinds.one_of("none", "systemd"),
        "hardware",
        "nothing",
        "Also run the image's own init. This lifts the seal.",
        "none",
    ),
    Option(
        "run_entrypoint",
        kinds.SWITCH,
        "hardware",
        "nothing",
        "Run the image's ENTRYPOINT and CMD as a service, with its HEALTHCHECK as readiness.",
        False,
    ),
    Option(
        "user",
        kinds.USER,
        "setting",
        "nothing",
        "Whom jobs, file calls, ssh and mounts are for. By default the image's user, or root.",
        short="u",
    ),
    Option(
        "lifetime", kinds.TIME_LIMIT, "setting", "nothing", "Shut down this long after each start."
    ),
    Option(
        "idle_timeout",
        kinds.TIME_LIMIT,
        "setting",
        "nothing",
        "Shut down when unused for this long.",
    ),
    Option(
        "on_idle",
        kinds.one_of("stop", "pause"),
        "setting",
        "nothing",
        "What the idle timeout does. The next call wakes a sandbox that it has paused.",
        "stop",
    ),
    Option(
        "ports",
        kinds.PORTS,
        "setting",
        "access",
        "Guest ports to publish, on the host's loopback unless told. HOST 0 picks a free one.",
        [],
        "publish",
        short="p",
    ),
    Option(
        "labels", kinds.LABELS, "setting", "nothing", "Notes to find it by.", {}, "label", short="l"
    ),
    Option(
        "harness_env",
        kinds.HARNESS_ENV,
        "start",
        "nothing",
        "Variables for a harness's service alone.",
    ),
    Option(
        "pull",
        kinds.one_of("always", "missing", "never"),
        "start",
        "nothing",
        "When to ask the registry about the image's tag. By default, once an hour.",
    ),
    Option(
        "wait",
        kinds.START_SWITCH,
        "start",
        "nothing",
        "Wait until the harnesses' services are ready.",
    ),
    Option(
        "warm",
        kinds.START_SWITCH,
        "start",
        "nothing",
        "Start a new sandbox from a cached boot. By default, wherever that is safe.",
    ),
    Option(
        "snapshot",
        Kind(str, metavar="SNAPSHOT"),
        "start",
        "a snapshot",
        "Start a new sandbox as a copy of this snapshot.",
        flag="from",
    ),
    Option("cold", Kind(bool), "start", "nothing", "Boot the disk, without the saved memory."),
)
BY_NAME = {option.name: option for option in OPTIONS}


def check(given: Mapping[str, object]) -> dict[str, object]:
    """The options that are not None, in normal form. This reads no file."""
    if unknown := given.keys() - BY_NAME:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    present = {name: value for name, value in given.items() if value is not None}
    if "image" in present and "root_disk" in present:
        raise SandboxError("a root disk is the whole root: give it or an image, not both")
    return {name: BY_NAME[name].kind.check(name, value) for name, value in present.items()}


def to_stored(given: Mapping[str, object]) -> dict[str, object]:
    """The fields of `sandbox.json` that these options set, but for files that go into the store."""
    return {
        name: convert(value)
        for name, value in check(given).items()
        if BY_NAME[name].is_stored and (convert := BY_NAME[name].kind.to_stored)
    }


def anchored(given: M) -> M:
    """The options with absolute paths, for use after the working folder may have changed."""

    def locate(name: str) -> Path:
        if not (found := Path(name).expanduser().absolute()).exists():
            raise ValueError(name)
        return found

    def absolute(name: str, value: object) -> object:
        with suppress(ValueError):  # A start says what is missing.
            value = value.absolute() if isinstance(value, Path) else value
            return BY_NAME[name].kind.locate(value, locate) if value else value
        return value

    return cast(M, {name: absolute(name, value) for name, value in given.items()})


def to_listed(stored: object) -> dict[str, object]:
    """The fields of `SandboxInfo` that come from a sandbox's record."""
    return {o.name: o.kind.to_listed(getattr(stored, o.name)) for o in OPTIONS if o.is_listed}


def settings_of(stored: object) -> dict[str, Any]:
    """The fields of a record that stay with a sandbox when it goes back to a snapshot."""
    names = [option.name for option in OPTIONS if option.scope == "setting"]
    return {name: getattr(stored, name) for name in names if name not in ("vmm", "accel")}


def hardware_changes(old: object, new: object) -> list[str]:
    """The options in which two records differ such that saved memory would not fit."""
    names = [option.name for option in OPTIONS if option.scope == "hardware" and option.is_stored]
    return [name for name in names if getattr(old, name) != getattr(new, name)]
