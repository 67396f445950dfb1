"""From a task's config, whatever its form, to a sandbox in which a sample can begin."""

import json
import os
import re
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from inspect_ai.util import ComposeConfig, is_dockerfile

from keelvm import AsyncSandbox, SandboxError
from keelvm.compose import images, reading, setups
from keelvm.compose.services import Service

from .environments import ContainerEnvironment, VmEnvironment

_METADATA = "SAMPLE_METADATA_"
_NO_IMAGE = re.compile(r'service "([^"]+)" has neither an image nor a build')


class Setup:
    def __init__(self, project: reading.Project) -> None:
        self.project = project
        self._options: Any = dict(project.project.get("x-keelvm") or {})
        self.pool_size: int | None = self._options.pop("pool", None)
        self._builds = images.Builds(
            self._options.pop("build_allow", ["*"]),
            self._options.pop("registries", []),
            self._options.get("host_proxy", False),
        )
        self._services: dict[str, Service] = {}

    async def start(self, name: str | None, labels: dict[str, str]) -> AsyncSandbox:
        options = self._options | {"labels": labels}
        box, self._services = await setups.start(
            self.project, options, self._builds, name=name, is_trusted=True
        )
        return box

    def environments(self, box: AsyncSandbox) -> dict[str, VmEnvironment]:
        """For the sandbox from `start`, or a copy. The default service is first."""

        def rank(name: str) -> tuple[bool, bool, int]:
            place = self.project.places.get(f"services.{name}", " 0")
            is_marked = (self.project.extensions[name] or {}).get("x-default")
            return not is_marked, name != "default", int(place.rpartition(" ")[2])

        services = {name: self._services[name] for name in sorted(self._services, key=rank)}
        return {
            name: (ContainerEnvironment if service.container else VmEnvironment)(box, service)
            for name, service in services.items()
        }


def uses_metadata(config: object) -> bool:
    if isinstance(config, str) and not is_dockerfile(config) and os.path.isfile(config):
        return _METADATA.encode() in Path(config).read_bytes()
    return _METADATA in repr(config)


async def load(config: object, metadata: Mapping[str, object]) -> Setup:
    env = {f"{_METADATA}{k.replace(' ', '_').upper()}": str(v) for k, v in metadata.items()}
    read = partial(_read, config, os.environ | env)
    return Setup(await anyio.to_thread.run_sync(read, abandon_on_cancel=True))


def _read(config: object, env: Mapping[str, str]) -> reading.Project:
    if config is None:  # So that a task with no config needs no reader to be compiled.
        content = {"services": {"default": {"image": _default_image()}}}
        return reading.Project(content, {"default": None}, [], {})
    if isinstance(config, ComposeConfig):
        with tempfile.TemporaryDirectory() as scratch:
            text = json.dumps(config.model_dump(by_alias=True, exclude_none=True))
            (file := Path(scratch, "compose.json")).write_text(text)
            return _read_file(file, Path.cwd(), env)
    if not isinstance(config, str):
        raise SandboxError(f"a config is a Dockerfile or a compose file, and not {config!r}")
    path = Path(config).absolute()
    if not is_dockerfile(config):
        return _read_file(path, path.parent, env)
    # As under Inspect's Docker, its own command is not run.
    service = {"build": {"dockerfile": path.name}, "entrypoint": [], "command": []}
    return reading.read([{"services": {"default": service}}], path.parent, env)


def _read_file(file: Path, folder: Path, env: Mapping[str, str]) -> reading.Project:
    """A service that names no image gets the default one."""
    added: dict[str, object] = {}
    while True:
        try:
            return reading.read([file, *[{"services": added}] * bool(added)], folder, env)
        except SandboxError as error:
            if not (found := _NO_IMAGE.search(str(error))) or found[1] in added:
                raise
            added[found[1]] = {"image": _default_image()}


def _default_image() -> str:
    return os.environ.get("KEELVM_IMAGE") or "default"
