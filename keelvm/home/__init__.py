"""What is stored under KEELVM_HOME."""

import re
from pathlib import Path

from keelvm_build.host.files import home_folder, home_subfolder

from ..errors import SandboxError

OWNER = r"[a-z0-9][a-z0-9-]{0,30}"  # A key's name. What that key makes on a server is OWNER+NAME.
_NAME = re.compile(rf"(?:{OWNER}\+)?[A-Za-z0-9][A-Za-z0-9_.-]{{0,62}}")


def root() -> Path:
    return home_folder()


def subfolder(name: str) -> Path:
    return home_subfolder(name)


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise SandboxError(
            f"a name is 1 to 63 of A-Z a-z 0-9 _ . -, starting with a letter or digit: {name!r}"
        )
    return name


def owner_of(name: str) -> str:
    """Empty for the operator's."""
    return name.rpartition("+")[0]


def without_owner(name: str) -> str:
    return name.rpartition("+")[2]
