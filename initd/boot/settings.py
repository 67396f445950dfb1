"""The `keelvm.*` kernel arguments."""

from typing import NamedTuple

RUNTIME = "/keelvm"


class BootError(Exception):
    """The boot cannot go on. The message is all that the host will learn."""


class Settings(NamedTuple):
    root: str = "LABEL=keelvm"
    disks: int | None = None
    hostname: str = "keelvm"
    owner_grace: int = 60
    hold: bool = False
    privileged: bool = False
    egress: bool = False
    address: str = ""
    gateway: str = ""
    dns: str = ""
    guest_init: str = ""
    mounts: str = ""


def parse(arguments: dict[str, str]) -> Settings:
    settings = Settings()
    for key, value in arguments.items():
        if key in ("root", "hostname", "address", "gateway", "dns", "guest_init", "mounts"):
            settings = settings._replace(**{key: value})  # type: ignore[arg-type]
        elif key not in Settings._fields:
            raise BootError(f"unknown kernel argument keelvm.{key}")
        elif key in ("hold", "privileged", "egress"):
            if value not in ("", "0", "1"):
                raise BootError(f"keelvm.{key} takes no value, or 0 or 1, not {value!r}")
            settings = settings._replace(**{key: value != "0"})  # type: ignore[arg-type]
        elif value.isascii() and value.isdigit():
            settings = settings._replace(**{key: int(value)})  # type: ignore[arg-type]
        else:
            raise BootError(f"keelvm.{key} must be a whole number, not {value!r}")
    if settings.guest_init not in ("", "systemd"):
        raise BootError(f"keelvm.guest_init takes systemd, not {settings.guest_init!r}")
    return settings
