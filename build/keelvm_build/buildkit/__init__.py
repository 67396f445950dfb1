"""Docker's own code for Dockerfiles and compose files, compiled from the Go modules in go.sum.

Debian's BuildKit is too old for many published Dockerfiles, and no package has its parser as a
program. `reader` runs on the host. `step` and `buildkitd` run in the builder's VM.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import TypeVar

import msgspec

from .. import cache, debian, disks
from ..architectures import HOST, Arch
from ..host import tools
from ..host.tools import BuildError

T = TypeVar("T")

MOUNT = "/opt/buildkit"

_HERE = Path(__file__).parent
_DAEMON = "github.com/moby/buildkit/cmd/buildkitd"
_DEBIANS_GO = "1.24"
_OLDEST_GO = (1, 21)  # From then on, Go fetches the version of itself that go.mod names.
_TIMEOUT = 3600  # Packing a large context takes time.


class Refused(BuildError):
    """Docker would refuse that file, or keelvm cannot do what it says."""


def harness(arch: Arch) -> Path:
    return _compiled(arch) / "disk"


def read(kind: str, request: object, answer: type[T]) -> T:
    """Ask `reader`."""
    done = subprocess.run(
        [_compiled(HOST) / "reader", kind],
        input=msgspec.json.encode(request),
        capture_output=True,
        env={"HOME": os.path.expanduser("~")},
        timeout=_TIMEOUT,
    )
    if done.returncode:
        raise Refused(done.stderr[:2200].decode(errors="replace").strip())
    return msgspec.json.decode(done.stdout, type=answer)


def _compiled(arch: Arch) -> Path:
    def build(into: Path) -> None:
        cache.log.warning("it is compiled from Go modules, which takes a few minutes, once")
        with cache.scratch() as work:
            (top := work / "disk").mkdir()
            env = {"GOMODCACHE": f"{work}/modules", "GOCACHE": f"{work}/compiled"}
            env = {name: os.environ.get(name) or path for name, path in env.items()}
            env |= {"GOFLAGS": "-modcacherw -buildvcs=false -trimpath", "GOTMPDIR": str(work)}
            env |= {"CGO_ENABLED": "0", "GOTOOLCHAIN": "auto", "GOWORK": "off", "GOOS": "linux"}
            go = _go(work)
            wanted = [(top, ["./step", _DAEMON])] + [(into, ["./reader"])] * (arch == HOST)
            for target, packages in wanted:
                command = [go, "build", "-ldflags=-s", "-o", f"{target}/", *packages]
                tools.run(command, env=env | {"GOARCH": arch.name}, cwd=_HERE)
            (top / "harness.toml").write_text(
                disks.manifest_text({"name": "buildkit", "mount": MOUNT})
            )
            disks.harness(top, into / "disk")

    sources = [*sorted(_HERE.glob("*/*.go")), _HERE / "go.mod"]
    return cache.entry(arch.entry("BuildKit"), sources, build, title="Dockerfile builder")


def _go(work: Path) -> str:
    """The host's, or else Debian's."""
    if own := shutil.which("go"):
        said = re.search(rb"go(\d+)\.(\d+)", tools.head([own, "version"], 100))
        if said and (int(said[1]), int(said[2])) >= _OLDEST_GO:
            return own
    index = debian.read_index()
    debian.extract([index.get(f"golang-{_DEBIANS_GO}-{part}") for part in ("go", "src")], work)
    return str(work / f"usr/lib/go-{_DEBIANS_GO}/bin/go")
