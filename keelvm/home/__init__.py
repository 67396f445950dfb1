"""What is stored under KEELVM_HOME."""

from pathlib import Path

from keelvm_build.cache import xdg_folder


def root() -> Path:
    return xdg_folder("KEELVM_HOME", "XDG_DATA_HOME", "~/.local/share")


def area(name: str) -> Path:
    """A folder of KEELVM_HOME. It is private: whoever reaches a VM's socket is root in that VM."""
    root().mkdir(parents=True, exist_ok=True)
    (root() / name).mkdir(mode=0o700, exist_ok=True)
    return root() / name
