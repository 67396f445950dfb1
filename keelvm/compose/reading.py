"""Reading compose files with Docker Compose's own loader, and refusing what no VM can honour."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from keelvm_build import buildkit

from ..dockerfile.texts import MAX_TEXT
from ..errors import SandboxError
from ..hosts.base import explained

# These need the host's hardware, or a later Docker than the one in a sandbox.
_REFUSED = {"gpus", "runtime", "models", "provider", "use_api_socket", "external_links"}
_REFUSED |= {"post_start", "pre_start", "pre_stop", "credential_spec", "isolation"}
_BUILD = {"context", "dockerfile", "dockerfile_inline", "args", "target", "secrets", "no_cache"}
# These change nothing about the files of the image that a service runs on.
_BUILD |= {"pull", "labels", "tags", "cache_from", "cache_to", "network", "provenance", "sbom"}
# A volume with such a source means the machine that Docker runs on, which here is the VM.
_VMS_OWN = re.compile(r"/(dev|etc|lib/modules|logs|proc|run|sys|tmp|var/run)(/|$)")


class Project(Struct):
    """What `docker compose config` would print, and what the set-up needs to know beside that."""

    project: dict[str, Any]
    extensions: dict[str, dict[str, Any] | None]  # The `x-` keys of each service.
    absolute: list[str]  # Sources of volumes that are written so.
    places: dict[str, str]  # The file and the line, by a path such as "services.web.image".
    folder: str = ""
    env: dict[str, str] = {}

    @property
    def services(self) -> dict[str, dict[str, Any]]:
        return dict(self.project["services"])

    def refusal(self, path: str, problem: str) -> SandboxError:
        place = self.places.get(path)
        return SandboxError(f"{place}: {path} {problem}" if place else f"{path} {problem}")

    def at_run_time(self, kind: str) -> set[str]:
        """The names of the secrets or the configs that a service gets, and not only a build."""
        return {
            one["source"] for service in self.services.values() for one in service.get(kind, ())
        }

    def copied(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """What names a file that the VM needs a copy of: its path, its settings, and their key."""
        for name, service in self.services.items():
            for volume in service.get("volumes", ()):
                source = volume.get("source", "")
                is_the_vms = source in self.absolute and _VMS_OWN.match(source)
                is_own = not is_the_vms or Path(source).is_relative_to(self.folder)
                if volume["type"] == "bind" and is_own:
                    yield f"services.{name}.volumes", volume, "source"
        for kind in ("secrets", "configs"):
            for name, settings in self.project.get(kind, {}).items():
                if "file" in settings and name in self.at_run_time(kind):
                    yield f"{kind}.{name}.file", settings, "file"


def read(
    files: Sequence[Path | Mapping[str, Any]],
    folder: Path,
    env: Mapping[str, str],
    within: Sequence[Path] = (),
) -> Project:
    """Each file overrides those before it. A mapping is one's content, and has no variables.

    Relative paths start at `folder`, and the VM gets copies only of what is in it. With `within`,
    the files are a stranger's, and may name nothing at all outside those folders.
    """
    with tempfile.TemporaryDirectory() as scratch, explained():
        paths = [_as_file(file, Path(scratch, f"{n}.json")) for n, file in enumerate(files)]
        request = {"files": [*map(str, paths)], "folder": str(folder := folder.absolute())}
        request["env"] = [
            f"{name}={value}" for name, value in env.items() if _is_text(name + value)
        ]
        request["within"] = [*map(str, within), scratch] if within else []
        project = buildkit.read("compose", request, Project)
    project.places = {k: v for k, v in project.places.items() if not v.startswith(scratch)}
    project.folder, project.env = str(folder), dict(env)
    if not project.services:
        raise SandboxError(f"{paths[-1]}: a compose file has `services`, each with its settings")
    _check_keys(project)
    copied = [(path, settings[key]) for path, settings, key in project.copied()]
    for path, named in [*copied, *(_read_files(project) if within else ())]:
        if not any(
            Path(named).resolve().is_relative_to(top.resolve()) for top in within or [folder]
        ):
            raise project.refusal(path, f"names {named}, which is outside the task's folder")
    return project


def _as_file(given: Path | Mapping[str, Any], scratch: Path) -> Path:
    if not isinstance(given, Path):
        scratch.write_text(json.dumps(given, ensure_ascii=False).replace("$", "$$"), "utf-8")
        return scratch
    if not given.is_file():
        raise SandboxError(f"there is no file {given}")
    if given.stat().st_size > MAX_TEXT:
        raise SandboxError(f"{given}: larger than 1 MiB")
    return given.absolute()


def _is_text(text: str) -> bool:
    return os.fsencode(text).decode(errors="ignore") == text


def _check_keys(project: Project) -> None:
    refused: list[str] = [key for key in ("jobs", "models") if key in project.project]
    for name, service in project.services.items():
        keys = [key for key in service if key in _REFUSED]
        keys += [f"build.{key}" for key in service.get("build", ()) if key not in _BUILD]
        keys += ["build.network"] * (service.get("build", {}).get("network") == "none")
        keys += ["volumes"] * any(v["type"] == "image" for v in service.get("volumes", ()))
        if "devices" in service.get("deploy", {}).get("resources", {}).get("reservations", {}):
            keys.append("deploy.resources.reservations.devices")
        if not service.get("build", {}).get("context", "/").startswith("/"):  # A URL.
            keys.append("build.context")
        refused += [f"services.{name}.{key}" for key in keys]
    for kind in ("networks", "volumes", "secrets", "configs"):
        found = project.project.get(kind, {}).items()
        refused += [f"{kind}.{name}.external" for name, given in found if given.get("external")]
    if refused:
        raise project.refusal(refused[0], "is not something that keelvm can honour")


def _read_files(project: Project) -> Iterator[tuple[str, str]]:
    yield "the variables' file", f"{project.folder}/.env"
    for name, settings in project.project.get("secrets", {}).items():
        if "file" in settings:
            yield f"secrets.{name}.file", settings["file"]
    for name, service in project.services.items():
        for key in ("env_file", "label_file"):
            for file in service.get(key, ()):
                yield f"services.{name}.{key}", file if isinstance(file, str) else file["path"]
        if build := service.get("build"):
            yield f"services.{name}.build", build["context"]
            yield (
                f"services.{name}.build",
                os.path.join(build["context"], build.get("dockerfile", "")),
            )
