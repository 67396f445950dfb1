"""A task's config, whatever its form, as one compose file with its variables replaced."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from inspect_ai.util import ComposeConfig, is_dockerfile

from keelvm import SandboxError

_VARIABLE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{(\w+)(?:(:?)([-?])([^}]*))?\})")
_MAX_SIZE = 1 << 20


class Compose(NamedTuple):
    folder: Path  # Where its relative paths start.
    content: dict[str, Any]
    uses_metadata: bool = False

    @property
    def services(self) -> dict[str, dict[str, Any]]:
        """The default one is first."""
        found = self.content["services"].items()
        return dict(sorted(found, key=lambda p: (not p[1].get("x-default"), p[0] != "default")))


def load(config: object, metadata: Mapping[str, object]) -> Compose:
    if config is None:
        return Compose(Path.cwd(), {"services": {"default": {}}})
    if isinstance(config, ComposeConfig):
        return _resolved(Path.cwd(), config.model_dump(by_alias=True, exclude_none=True), metadata)
    if not isinstance(config, str):
        raise SandboxError(f"a config is a Dockerfile or a compose file, and not {config!r}")
    path = Path(config).absolute()
    if is_dockerfile(config):  # As under Inspect's Docker, its own command is not run.
        service = {"build": {"dockerfile": path.name}, "entrypoint": [], "command": []}
        return Compose(path.parent, {"services": {"default": service}})
    if path.stat().st_size > _MAX_SIZE:
        raise SandboxError(f"{path}: larger than 1 MiB")
    try:
        return _resolved(path.parent, yaml.safe_load(path.read_bytes()), metadata)
    except (yaml.YAMLError, SandboxError) as error:
        raise SandboxError(f"{path}: {error}") from None


def _resolved(folder: Path, content: Any, metadata: Mapping[str, object]) -> Compose:
    services = content.get("services") if isinstance(content, dict) else None
    if not (
        services
        and isinstance(services, dict)
        and all(isinstance(s, dict) for s in services.values())
    ):
        raise SandboxError("a compose file has `services`, each with its settings")
    values = {
        f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value)
        for key, value in metadata.items()
    }
    values, used = {**os.environ, **values}, []

    def replace(found: re.Match[str]) -> str:
        dollar, bare, braced, colon, operator, other = found.groups()
        used.append(name := bare or braced or "")
        if dollar or not operator or values.get(name) or (name in values and not colon):
            return dollar or values.get(name, "")
        if operator == "?" and not (name.startswith("SAMPLE_METADATA_") and not metadata):
            raise SandboxError(f"${name} is not set: {other}")
        return other

    def visit(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: visit(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(visit, value))
        return _VARIABLE.sub(replace, value) if isinstance(value, str) else value

    return Compose(folder, visit(content), any(n.startswith("SAMPLE_METADATA_") for n in used))
