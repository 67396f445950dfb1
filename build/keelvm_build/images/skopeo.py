"""Reading registries and archives with skopeo, which checks the digests."""

import os
import re
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from .. import programs
from ..architectures import Arch
from ..host import tools
from ..host.tools import Argument, BuildError
from . import logins
from .manifests import MAX_SIZE, Manifest

_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?/")
# skopeo waits out a 429 for minutes, and says so only in its debug log.
_WAITING = re.compile(rb"Too many requests to \S+/manifests/\S+ sleeping for ([\d.]+)")
_MAX_WAIT = 3.0  # For a limit on bursts, its first wait of 2 s is enough.
_POLICIES = ("~/.config/containers/policy.json", "/etc/containers/policy.json")


class Repository:
    """A repository that is reached with the user's credentials and mirrors, at any address."""

    def __init__(self, name: str) -> None:
        self._name = name

    def manifest(self, version: str) -> bytes:
        reference = f"{self._name}{'@' if ':' in version else ':'}{version}"
        command = ["--command-timeout=30s", "inspect", "--raw", *self._tls("")]
        with tempfile.TemporaryFile() as manifest, logins.options(reference, "") as login:
            try:
                _run([*command, *login, f"docker://{reference}"], stdout=manifest.fileno())
            except BuildError as error:
                raise BuildError(f"{reference} is no file, and cannot be pulled: {error}") from None
            manifest.seek(0)
            return manifest.read(MAX_SIZE)

    def download(self, digest: str, manifest: Manifest, known: Collection[str], into: Path) -> Path:
        (blobs := into / "sha256").mkdir()
        for name in known:  # It takes a file of that name for the layer.
            (blobs / name).touch()
        options: list[Argument] = ["--preserve-digests", "--dest-shared-blob-dir", into]
        with logins.options(pinned := f"{self._name}@{digest}", "src-") as login:
            _copy([*options, *login, *self._tls("src-"), f"docker://{pinned}", "oci:layout"], into)
        return blobs

    def _tls(self, prefix: str) -> list[str]:
        """As with docker, a registry on loopback may speak plain HTTP."""
        return [f"--{prefix}tls-verify=false"] if _LOOPBACK.match(self._name) else []


def unpack(transport: str, path: Path, arch: Arch, scratch: Path) -> Path:
    """Returns a folder in `scratch` with a saved image's manifest.json, and its blobs."""
    (scratch / "image").symlink_to(path.absolute())  # skopeo would end the path at a colon.
    _copy([f"{transport}:image", "dir:blobs"], scratch, f"--override-arch={arch.name}")
    return scratch / "blobs"


def _copy(arguments: Sequence[Argument], scratch: Path, *options: str) -> None:
    command = [*options, "--tmpdir", scratch, "copy", "--retry-times=3", *arguments]
    _run(command, cwd=scratch, stdout=2)


def _run(arguments: Sequence[Argument], *, stdout: int, cwd: Path | None = None) -> None:
    import certifi  # It would slow every start.

    waited = 0.0

    def keep(line: bytes) -> bool:
        nonlocal waited
        if waiting := _WAITING.search(line):
            waited += float(waiting[1])
        if waited > _MAX_WAIT:
            raise BuildError(
                "the registry's rate limit is reached (429 Too Many Requests): "
                "try later, or raise the limit with `skopeo login`"
            )
        return b"level=debug" not in line

    command: list[Argument] = [programs.find("skopeo"), "--debug", "--override-os=linux"]
    if not any(Path(path).expanduser().exists() for path in _POLICIES):
        command.append("--insecure-policy")  # As Docker: digests are checked, and no signature.
    # Go reads this file and the system's folders, so it adds to a host that may have no roots.
    roots = {"SSL_CERT_FILE": os.environ.get("SSL_CERT_FILE") or certifi.where()}
    tools.watch([*command, *arguments], keep, stdout=stdout, cwd=cwd, env=roots)
