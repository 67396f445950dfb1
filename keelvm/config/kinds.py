"""The kinds of value that an option can take, such as a size or one of a few words."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from vsock_rpc.internal import format_size, parse_duration, parse_size

from ..errors import SandboxError
from . import labels, mounts, nic, ports, rulefiles, rules, rulesets, secrets

MIB = 1 << 20
_TEN_YEARS = 3653 * 86400

File = str | os.PathLike[str]
Duration = float | str
HarnessEnv = Mapping[str, Mapping[str, str]]
# Finds a file that a config file names, or raises ValueError.
Locate = Callable[[str], Path]


class NamedFile(NamedTuple):
    """An image in the store, with the name by which a client of a server has given it."""

    path: Path
    name: str

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


class Kind(NamedTuple):
    """The forms that a value takes on its way from the user to `sandbox.json`."""

    # Its types.
    argument: object  # As an argument of `Sandbox.start`.
    in_file: object = None  # In a config file. None if it cannot stand there.
    stored: object = None  # In `sandbox.json`. None if it is not stored under its own name.
    listed: object = None  # In `SandboxInfo`, if that differs from `stored`.
    # Its flag.
    metavar: str | None = None
    from_text: Callable[[str], object] = str
    choices: tuple[str, ...] = ()
    repeated: bool = False
    must_exist: bool = False  # The text is a path, and a missing file is a usage error.
    # Given the option's name and an argument, returns it in normal form or raises. No I/O.
    check: Callable[[str, Any], object] = lambda name, value: value
    # From the normal form to the stored one. It may read files. None for a file that goes into
    # the store, which `start.resolve` sees to.
    to_stored: Callable[[Any], object] | None = lambda value: value
    to_listed: Callable[[Any], object] = lambda value: value
    # Given what a client wants and what a server offers, both stored, returns what the client
    # gets, or raises `NotOffered`. None means that it has to be the very same.
    within: Callable[[Any, Any], object] | None = None
    # Makes the paths in a config file's value independent of the working folder.
    locate: Callable[[Any, Locate], object] = lambda value, locate: value


def whole_number(low: int, high: int) -> Kind:
    def check(name: str, value: object) -> int:
        if not isinstance(value, int) or not low <= value <= high:
            raise SandboxError(f"{name} must be a whole number from {low} to {high}, not {value!r}")
        return value

    return Kind(int, in_file=int, stored=int, from_text=int, check=check)


def size(low: int, high: int) -> Kind:
    """The kind of a size between two bounds, which is rounded up to whole MiB."""

    def check(name: str, value: object) -> int:
        size = parse_size(value) if isinstance(value, str) else value
        if not isinstance(size, int | float):
            raise TypeError(f"{name} is a number of bytes or text such as '2G', not {value!r}")
        if not low <= size <= high:
            raise SandboxError(
                f"{name.replace('_', ' ')} must be {format_size(low)} to {format_size(high)}, "
                f"not {format_size(size)}; write it as 512M or 2G"
            )
        return int(-(-size // MIB) * MIB)

    return Kind(
        int | str, in_file=str | int, stored=int, metavar="SIZE", from_text=parse_size, check=check
    )


def one_of(*words: str) -> Kind:
    def check(name: str, value: object) -> object:
        if value not in words:
            raise SandboxError(f"{name} must be {' or '.join(words)}, not {value!r}")
        return value

    return Kind(
        Literal[words], in_file=str, stored=str, listed=Literal[words], choices=words, check=check
    )


def seconds(name: str, value: object) -> float:
    """A duration, given as a number or as text. 0 stands for no limit."""
    number = parse_duration(value) if isinstance(value, str) else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(f"{name} is a number of seconds or text such as '30m', not {value!r}")
    if not 0 <= number <= _TEN_YEARS:
        raise SandboxError(
            f"{name.replace('_', ' ')} is up to ten years, or 0 for none: not {value}"
        )
    return number


def _check_switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):  # The text "false" must not lift the seal.
        raise TypeError(f"{name} is True or False, not {value!r}")
    return value


def _check_list(name: str, value: object) -> object:
    if isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} takes a list, and not one item")
    return value


def _check_nic(name: str, value: object) -> object:
    nic.parse(str(value))
    return value


def _check_user(name: str, value: object) -> object:
    if not (isinstance(value, str) and re.fullmatch(r"([\w.@$-]{1,64}(:[\w.@$-]{1,64})?)?", value)):
        raise SandboxError(f"{name} is text such as 'user' or '1000:1000', and not {value!r}")
    return value


def _locate_image(image: str, locate: Locate) -> File:
    # Here, to keep the builder out of a mere join.
    from keelvm_build.images import bases, references

    if bases.named(image):
        return image
    try:
        found = locate(image)
    except ValueError:
        if references.is_reference(str(image)):
            return image
        raise
    # A folder is no image, and may well be the context that an image of its name was built from.
    return image if found.is_dir() and references.is_reference(f"docker://{image}") else found


def _locate_kernel(choice: str, locate: Locate) -> File:
    from keelvm_build.kernels import kernel

    return choice if choice in kernel.OURS else locate(choice)


SWITCH = Kind(bool, in_file=bool, stored=bool, check=_check_switch)
START_SWITCH = Kind(bool, in_file=bool)
TIME_LIMIT = Kind(
    Duration,
    in_file=str | float,
    stored=float | None,
    metavar="TIME",
    from_text=parse_duration,
    check=seconds,
    to_stored=lambda seconds: seconds or None,
)
NIC = Kind(str, in_file=str, stored=str, metavar="none|nat|tap:NAME", check=_check_nic)
USER = Kind(
    str,
    in_file=str,
    stored=str | None,
    metavar="USER[:GROUP]",
    check=_check_user,
    to_stored=lambda user: user or None,
)
IMAGE = Kind(
    File,
    in_file=str,
    stored=str | None,
    metavar="minimal|desktop|FILE|REFERENCE",
    to_stored=None,
    locate=_locate_image,
)
ROOT_DISK = Kind(
    File,
    in_file=str,
    metavar="EXT4",
    from_text=Path,
    to_stored=None,
    locate=lambda name, locate: locate(name),
)
KERNEL = Kind(
    File,
    in_file=str,
    stored=str,
    metavar="debian|tuned|FILE",
    to_stored=None,
    locate=_locate_kernel,
)
HARNESSES = Kind(
    Sequence[File],
    in_file=list[str],
    stored=dict[str, str],
    listed=list[str],
    repeated=True,
    must_exist=True,
    check=_check_list,
    to_stored=None,
    to_listed=list,
    locate=lambda names, locate: list(map(locate, names)),
)
HARNESS_ENV = Kind(HarnessEnv, metavar="HARNESS:NAME[=VALUE]", repeated=True)
RULES = Kind(
    Sequence[str],
    in_file=list[str],
    stored=list[rules.Rule],
    listed=list[str],
    metavar="RULE|@FILE",
    repeated=True,
    check=_check_list,
    to_stored=lambda texts: rulesets.merge(rulefiles.parse_rules(texts)),
    to_listed=lambda stored: list(map(str, stored)),
    within=rulesets.within,
    locate=lambda texts, locate: [rulefiles.locate(text, locate) for text in texts],
)
MOUNTS = Kind(
    Sequence[str],
    in_file=list[str],
    stored=list[str],
    metavar="HOST:GUEST[:rw]",
    repeated=True,
    check=_check_list,
    to_stored=mounts.to_stored,
    within=mounts.within,
    locate=lambda texts, locate: [mounts.locate(text, locate) for text in texts],
)
PORTS = Kind(
    Sequence[str],
    in_file=list[str | int],
    stored=list[str],
    metavar="[ADDRESS:]HOST:GUEST",
    repeated=True,
    check=_check_list,
    to_stored=ports.to_stored,
    within=ports.within,
)
LABELS = Kind(
    Mapping[str, str],
    in_file=dict[str, str],
    stored=dict[str, str],
    metavar="KEY=VALUE",
    repeated=True,
    check=labels.check,
)
SECRETS = Kind(
    secrets.Given,
    in_file=list[str],
    stored=dict[str, list[str]],
    listed=list[str],
    metavar="NAME@HOST[,header=H]",
    repeated=True,
    check=_check_list,
    to_stored=secrets.bindings,
    within=secrets.within,
    to_listed=lambda bound: [f"{name}@{host}" for name, hosts in bound.items() for host in hosts],
)
