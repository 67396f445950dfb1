"""The logins that `docker login` has left with a helper program, which skopeo does not ask."""

import base64
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from .. import cache
from . import references

_HUB = {"docker.io": "https://index.docker.io/v1/"}  # The name under which Docker keeps that login.
_TIMEOUT = 60  # It may ask the user to unlock a keyring.


class _Settings(msgspec.Struct):
    auths: dict[str, object] = {}
    credsStore: str = ""
    credHelpers: dict[str, str] = {}


class _Login(msgspec.Struct):
    Username: str
    Secret: str


@contextmanager
def options(reference: str, prefix: str) -> Iterator[list[str]]:
    """skopeo's options for a login, which is in a nameless file and on no command line."""
    registry = references.full_name(reference).partition("/")[0]
    if not (login := _stored(registry)):
        yield []
        return
    pair = b"%s:%s" % (login.Username.encode(), login.Secret.encode())
    entry = {"auth": base64.b64encode(pair).decode()}
    if login.Username == "<token>":
        entry = {"auth": base64.b64encode(b"<token>:").decode(), "identitytoken": login.Secret}
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(msgspec.json.encode({"auths": {registry: entry, **_skopeos_own()}}))
        yield [f"--{prefix}authfile=/proc/{os.getpid()}/fd/{file.fileno()}"]


def _skopeos_own() -> dict[str, object]:
    """What `skopeo login` has stored, which it no longer reads once it is given a file."""
    running = os.environ.get("XDG_RUNTIME_DIR")
    places = [f"{running}/containers" if running else f"/run/containers/{os.getuid()}"]
    places.insert(0, f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/containers")
    found: dict[str, object] = {}
    for place in places:
        with suppress(OSError, ValueError):
            data = Path(place, "auth.json").expanduser().read_bytes()
            found |= msgspec.json.decode(data, type=_Settings).auths
    return found


def _stored(registry: str) -> _Login | None:
    path = Path(os.environ.get("DOCKER_CONFIG") or "~/.docker").expanduser() / "config.json"
    if not path.is_file() or os.environ.get("REGISTRY_AUTH_FILE"):
        return None
    try:
        settings = msgspec.json.decode(path.read_text("utf-8-sig") or "{}", type=_Settings)
        if not settings.credsStore or registry in settings.credHelpers:
            return None
        done = subprocess.run(
            [f"docker-credential-{settings.credsStore}", "get"],
            input=_HUB.get(registry, registry).encode(),
            capture_output=True,
            timeout=_TIMEOUT,
        )
        if not done.returncode:
            login = msgspec.json.decode(done.stdout, type=_Login)
            return login if login.Secret else None
        if b"credentials not found" in done.stdout + done.stderr:
            return None
        problem = (done.stderr or done.stdout)[:200].decode(errors="replace").strip()
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        problem = str(error)
    cache.log.warning("the credsStore in %s gives no login for %s: %s", path, registry, problem)
    return None
