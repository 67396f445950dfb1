"""Installing an agent inside a VM, and keeping each version as a harness in the cache."""

import logging
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from harness_loader import manifest
from keelvm_build import cache, disks, toolbox
from keelvm_build.architectures import Arch
from keelvm_build.host import locks
from keelvm_build.host.files import atomic_write
from vsock_rpc import GuestError, Result
from vsock_rpc.internal import printable_lines

from ..blocking import Sandbox
from ..egress import recording
from ..errors import SandboxError
from ..hosts.base import Host
from .spec import VERSION, Agent

log = logging.getLogger("keelvm")

MOUNT = "/opt/keelvm-agent"
FRESH = 7 * 24 * 3600
MAX_SIZE = "8G"

_SCRIPT = Path(__file__).with_name("install.sh")
_MIRRORS = ("npm_config_registry", "NPM_CONFIG_REGISTRY", "PIP_INDEX_URL")
_ASK = {
    "npm": 'npm view "$1@$2" version',
    "pip": """pip index versions "$1" | sed -n '1s/.*(\\(.*\\))/\\1/p'""",
}


def harness(
    agent: Agent,
    arch: Arch,
    *,
    host: str | Host | None = None,
    allow: Sequence[str] = ("*",),
    host_proxy: bool = False,
    renew: bool = False,
) -> tuple[Path, str]:
    """The disk and its version. Without one, the registry is asked each week, or with `renew`."""
    installer, package = ("npm", agent.spec.npm) if agent.spec.npm else ("pip", agent.spec.pip)
    assert package
    assert agent.spec.program
    name = arch.entry(f"agent_{re.sub(r'[^A-Za-z0-9]+', '_', package).strip('_')}")
    recipe: list[str | Path] = [installer, package, agent.spec.program, _SCRIPT]
    # A tag such as `latest` leads to the version that it last stood for.
    is_exact = bool(agent.version and agent.version[0].isdigit())
    tag = cache.folder() / "agents" / f"{name}@{agent.version or 'latest'}"

    def cached() -> tuple[Path, str] | None:
        version = agent.version if is_exact else tag.exists() and tag.read_text()
        folder = version and cache.find(name, [*recipe, version])
        return (folder / "disk", version) if folder and version else None

    def current() -> tuple[Path, str] | None:
        found = cached()
        is_fresh = found and (is_exact or (not renew and time.time() - tag.stat().st_mtime < FRESH))
        return found if is_fresh else None

    def install() -> tuple[Path, str]:
        log.warning("asking for %s in a VM of its own", package)
        start = partial(Sandbox.start, host=host, image="default", arch=arch.name, memory="2G")
        with start(allow=allow, host_proxy=host_proxy) as box:
            version = agent.version if is_exact else _ask(box, installer, package, agent.version)
            assert version
            words = [installer, package, version, str(agent.spec.program)]
            fill, title = partial(_fill, box, words), f"harness of {package} {version}"
            return cache.entry(name, [*recipe, version], fill, title=title) / "disk", version

    if found := current():
        return found
    tag.parent.mkdir(parents=True, exist_ok=True)
    with locks.locked(tag.with_name(f".{name}.lock")):
        if found := current():
            return found
        try:
            found = install()
        except (SandboxError, GuestError) as error:
            if renew or not (found := cached()):
                raise
            log.warning("keeping %s %s for another week: %s", package, found[1], error)
        if not is_exact:
            with atomic_write(tag) as draft:
                draft.write_text(found[1])
        return found


def _ask(box: Sandbox, installer: str, package: str, tag: str | None) -> str:
    if tag and installer == "pip" and tag != "latest":
        raise SandboxError(f"pip has no tags: give a version of {package} in place of {tag!r}")
    done = _run(box, _ASK[installer], package, tag or "latest")
    if not re.fullmatch(VERSION, version := done.stdout.strip()):
        raise _failure(box, f"the registry has no {package}@{tag or 'latest'}", done)
    return version


def _fill(box: Sandbox, words: list[str], into: Path) -> None:
    if (done := _run(box, _SCRIPT.read_text(), MOUNT, *words, toolbox.MOUNT)).exit_code:
        raise _failure(box, f"{words[1]} {words[2]} could not be installed", done)
    with cache.scratch() as scratch:
        box.files.download(MOUNT, top := scratch / "top", expect="dir", max_size=MAX_SIZE)
        with suppress(FileNotFoundError):  # The guest may have made that a link.
            (top / manifest.FILENAME).unlink()
        text = f'name = "keelvm-agent"\nmount = "{MOUNT}"\npath = ["bin"]\n'
        (top / manifest.FILENAME).write_text(text)
        disks.harness(top, into / "disk")


def _run(box: Sandbox, script: str, *words: str) -> Result[str]:
    # A package's own scripts could read a password in a mirror's URL.
    mirrors = {name: url for name in _MIRRORS if (url := os.environ.get(name)) and "@" not in url}
    return box.run(["sh", "-c", script, "sh", *words], env=mirrors, text=True, max_output=1 << 16)


def _failure(box: Sandbox, problem: str, done: Result[str]) -> SandboxError:
    lines = [line[:300] for line in printable_lines(done.stderr).splitlines()[-15:]]
    refused = dict.fromkeys(r.host for r in filter(recording.is_refusal, box.egress_log()))
    if names := ", ".join(filter(None, [*refused][:5])):
        lines.append(f"It was refused {names}: see --allow of `keelvm build agent`.")
    return SandboxError("\n  ".join([problem, *lines]))
