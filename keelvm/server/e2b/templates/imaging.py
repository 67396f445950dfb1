"""Making a build's image, by running `keelvm build dockerfile`."""

import base64
import os
import re
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import anyio
import msgspec

from keelvm_build import store
from keelvm_build.architectures import Arch
from keelvm_build.images import bases, making
from vsock_rpc.internal import in_thread

from ....config import nic
from ....config.generated import VmOptions
from ....dockerfile.steps import NAMESPACE
from ....errors import SandboxError
from ....home import images, owner_of
from ..http.errors import unsupported
from . import logs, uploads
from .catalog import Build, Template
from .recipe import Dockerfile, Recipe

_COMMAND = [sys.executable, "-P", "-c", "from keelvm.cli import main; main()"]
_STEP = re.compile(r"STEP \d+/\d+, line (\d{1,6}): .*")
_NOISE = re.compile(r"keelvm: built e2b/.*")
_FAILURE = "the build failed at "
_LAST_LINES = 20


class Progress:
    """Turns the builder's output into the build's log, and knows which step has been reached."""

    def __init__(self, recipe: Recipe, steps: list[int], log: Callable[[str], None]) -> None:
        self.step = 0
        self.last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._recipe, self._steps, self._log = recipe, steps, log
        self._line = 0
        self._has_failed = False

    @property
    def title(self) -> str:
        if not self.step:
            return "the base"
        return f"step {self.step}/{len(self._recipe.steps)}, {self._recipe.steps[self.step - 1]}"

    def note(self, line: str) -> None:
        if (found := _STEP.fullmatch(line)) and self._line < int(found[1]) <= len(self._steps):
            self._line = int(found[1])
            self.reach(self._steps[self._line - 1])
        elif _FAILURE in line or self._has_failed:  # The lines that follow were seen already.
            self._has_failed = True
            if "was refused" in line:
                self.last_lines.append(line.strip())
        elif line.strip() and not _NOISE.fullmatch(line):
            # The builder's error has the whole of our own line, which says nothing to a client.
            line = re.sub(r'^process ".*" did not complete successfully: ', "", line)
            self.last_lines.append(line[:500])
            self._log(line)

    def reach(self, step: int) -> None:
        """The builder says nothing of the steps that change no file."""
        while self.step < step:
            self.step += 1
            self.last_lines.clear()
            self._log(
                f"[{self.step}/{len(self._recipe.steps)}] {self._recipe.steps[self.step - 1]}"
            )


def check_credentials(recipe: Recipe) -> None:
    if (registry := recipe.from_image_registry) and registry.get("type") != "registry":
        raise unsupported("A cloud's own way to log in to its registry")


def name_image(name: str, make: Callable[[], Path]) -> None:
    with store.using():
        images.add(name, store.add(make()))


def name_same_image(name: str, base: str, arch: Arch) -> None:
    if ours := bases.BY_NAME.get(base):
        name_image(name, partial(making.base_image, ours, arch))
    elif digest := images.find(base):
        name_image(name, partial(store.path, digest))
    else:
        raise SandboxError(f"the image {base} has been removed")


async def run_builder(
    template: Template,
    build: Build,
    recipe: Recipe,
    dockerfile: Dockerfile,
    options: VmOptions,
    registries: Sequence[str],
    progress: Progress,
) -> None:
    """In a process of its own, which a cancel can end. `options` are the operator's."""
    work = template.folder / "work"
    allow = [*["*"] * (options.get("net") == nic.NAT), *(options.get("allow") or ())] or ["none"]
    flags = [f"--tag={build.image}", *(f"--allow={rule}" for rule in allow)]
    flags += [f"--build-arg={name}={value}" for name, value in dockerfile.arguments.items()]
    flags += [f"--registry={start}" for start in registries]
    flags += ["--host-proxy"] * bool(options.get("host_proxy"))
    flags += [f"--arch={arch}"] if (arch := options.get("arch")) else []
    # Steps are cached by their inputs, and no key may learn of one that another has built.
    flags += [f"--build-arg={NAMESPACE}={owner}"] if (owner := owner_of(template.name)) else []
    flags += ["--no-cache"] * recipe.force
    try:
        env = await in_thread(partial(_prepare, work, template, recipe, dockerfile))
        command = [*_COMMAND, "build", "dockerfile", *flags, f"--file={work}/Dockerfile"]
        async with await anyio.open_process(
            [*command, work / "context"],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            env=env,
        ) as process:
            assert process.stdout
            try:
                pending = b""
                async for data in process.stdout:
                    *lines, pending = re.split(rb"[\r\n]", pending + data)
                    pending = pending[: logs.MAX_LINE]
                    for line in lines:
                        progress.note(line.decode(errors="replace"))
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            raise SandboxError("\n".join(progress.last_lines))
        progress.reach(len(recipe.steps))
    finally:
        await in_thread(partial(shutil.rmtree, work, ignore_errors=True))


def _prepare(
    work: Path, template: Template, recipe: Recipe, dockerfile: Dockerfile
) -> dict[str, str]:
    """Returns the builder's environment."""
    shutil.rmtree(work, ignore_errors=True)
    (context := work / "context").mkdir(parents=True)
    uploads.unpack(template, {step.files_hash for step in recipe.steps if step.files_hash}, context)
    (work / "Dockerfile").write_text(dockerfile.text, "utf-8")
    if not (given := recipe.from_image_registry):
        return dict(os.environ)
    host, slash, _ = (recipe.from_image or "").partition("/")
    host = host if slash and (host == "localhost" or set(host) & set(".:")) else "docker.io"
    login = base64.b64encode(f"{given.get('username')}:{given.get('password')}".encode()).decode()
    (work / "auth.json").write_bytes(msgspec.json.encode({"auths": {host: {"auth": login}}}))
    return {**os.environ, "REGISTRY_AUTH_FILE": str(work / "auth.json")}
