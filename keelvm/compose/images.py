"""The image of each service, in this machine's store. The caller is a `store.user`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from keelvm_build import architectures
from keelvm_build.architectures import ALL, Arch

from ..dockerfile import building, planning, steps, texts
from ..dockerfile.bases import Bases
from ..dockerfile.secrets import MAX_SIZE
from .reading import Project


class Builds(NamedTuple):
    allow: Sequence[str] = ("*",)
    registries: Sequence[str] = ()
    host_proxy: bool = False
    uses_cache: bool = True
    on_output: Callable[[bytes], object] = len


def arch_of(project: Project, given: str | None) -> Arch | None:
    """The one that is `given`, or else the one that the services name, if they do."""
    for name, service in project.services.items():
        # Docker takes `linux/arm64/v8`, `linux/aarch64` and `arm64` alike.
        word = service.get("platform", "").lower().removeprefix("linux").strip("/").split("/")[0]
        named = next((one.name for one in ALL if word in (one.name, one.machine)), None)
        if word and (not named or named != (given := given or named)):
            raise project.refusal(f"services.{name}.platform", "is not that of the sandbox")
    return architectures.choose(given) if given else None


def get(project: Project, service: dict[str, Any], arch: Arch, builds: Builds) -> str:
    """Its digest."""
    build = service.get("build") or {}
    policy: Any = "always" if build.get("pull") else service.get("pull_policy")
    bases = Bases(arch, policy if policy in ("always", "never") else None, builds.registries)
    if not build:
        return bases.get(service["image"])
    context = Path(build["context"])
    path = context / build.get("dockerfile", "Dockerfile")
    text = build.get("dockerfile_inline") or texts.read_inside(context, path)
    arguments = {name: value for name, value in build.get("args", {}).items() if value is not None}
    file = planning.Dockerfile(
        path, text, context, texts.read_ignored(context, path), arguments, build.get("target")
    )
    secrets = {
        wanted.get("target") or wanted["source"]: _secret(project, wanted["source"])
        for wanted in build.get("secrets", ())
    }
    machine = building.machine(arch) | {"allow": builds.allow, "host_proxy": builds.host_proxy}
    uses_cache = builds.uses_cache and not build.get("no_cache")
    return building.build(
        file, bases, steps.Options(machine, secrets, uses_cache, builds.on_output)
    )


def _secret(project: Project, name: str) -> bytes:
    if "file" not in (settings := project.project["secrets"][name]):
        return project.env.get(settings["environment"], "").encode()
    with open(settings["file"], "rb") as file:
        return file.read(MAX_SIZE + 1)
