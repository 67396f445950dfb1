"""An image's own manifest: what jobs get unless they ask for something else."""

import msgspec

PATH = ".keelvm/image.json"


def is_variable(name: str, value: str) -> bool:
    return bool(name) and "=" not in name and "\0" not in name + value


class Defaults(msgspec.Struct, omit_defaults=True):
    env: dict[str, str] = {}
    user: str | None = None
    workdir: str | None = None

    def __post_init__(self) -> None:
        for name, value in self.env.items():
            if not is_variable(name, value):
                raise ValueError(f"{name!r} cannot be an environment variable")
        if self.workdir is not None and (self.workdir[:1] != "/" or "\0" in self.workdir):
            raise ValueError(f"the workdir must be an absolute path, not {self.workdir!r}")
