"""Reading VM options from a TOML file."""

from pathlib import Path

import msgspec

from harness_loader import toml

from ..errors import SandboxError
from . import options

_Keys = msgspec.defstruct(
    "_Keys", [(o.name, o.kind.in_file, None) for o in options.OPTIONS if o.kind.in_file]
)


def read(path: Path) -> dict[str, object]:
    """The options that the file sets. Its relative paths start at its own folder."""
    try:
        with open(path, "rb") as file:
            keys = toml.decode(file.read(toml.MAX_SIZE + 1), _Keys)
        given = {k: v for k, v in msgspec.structs.asdict(keys).items() if v is not None}
        return {key: _checked(key, value, path.parent) for key, value in given.items()}
    except ValueError as error:
        raise SandboxError(f"{path}: {error}") from None


def _checked(key: str, value: object, folder: Path) -> object:
    def locate(name: str) -> Path:
        if not (found := folder / Path(name).expanduser()).exists():
            raise ValueError(f"there is no file {found}")
        return found

    try:
        value = options.BY_NAME[key].kind.locate(value, locate)
        options.to_stored({key: value})
    except (SandboxError, ValueError, RuntimeError, OverflowError, OSError) as error:
        raise ValueError(f"`{key}`: {error}") from None
    return value
