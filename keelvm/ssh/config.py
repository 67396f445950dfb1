"""The block for OpenSSH's configuration, and the host key that it trusts."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import asyncssh

from keelvm_build.host.files import atomic_write

from .. import home
from ..errors import SandboxError

SUFFIX = ".keelvm"
DEFAULT_USER = "default"  # Stands for the image's user, since ssh always sends a name.
_ALIAS = "keelvm"


def host_key() -> asyncssh.SSHKey:
    """One key serves all sandboxes: the server is this user's own process."""
    path = home.subfolder("ssh") / "host_key"
    if not path.exists():
        with NamedTemporaryFile(dir=path.parent) as draft, suppress(FileExistsError):
            draft.write(asyncssh.generate_private_key("ssh-ed25519").export_private_key())
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)  # Of two that race, the first wins.
    try:
        return asyncssh.read_private_key(path)
    except asyncssh.KeyImportError:
        raise SandboxError(f"{path} is damaged: delete it, and run `keelvm ssh-config`") from None


def block() -> str:
    """Write the file of known hosts, and return the block that names it."""
    known_hosts = home.subfolder("ssh").absolute() / "known_hosts"
    # A whole path, since an editor starts ssh without this PATH or these variables.
    env = {"KEELVM_HOME": home.root().absolute(), "KEELVM_HOST": os.environ.get("KEELVM_HOST", "")}
    if env["KEELVM_HOST"] and (ca := os.environ.get("KEELVM_CA")):
        env["KEELVM_CA"] = Path(ca).absolute()
    words = [f"{name}={_for_shell(str(value))}" for name, value in env.items()]
    python = " ".join(["env", *words, _for_shell(sys.executable)])
    lines = [
        # A name can come from a git URL, and an older ssh would let a quote in it reach the shell.
        f'Host *{SUFFIX} "!*\'*"',
        # %n, since %h is in lower case and a sandbox's name need not be.
        f"    ProxyCommand {python} -P -c 'from keelvm.cli import main; main()' ssh-proxy -- '%n'",
        f"    User {DEFAULT_USER}",
        f"    HostKeyAlias {_ALIAS}",
        f"    UserKnownHostsFile {_quoted(known_hosts)}",
        "    StrictHostKeyChecking yes",
        "    UpdateHostKeys no",
        "    ForwardAgent no",
        "    ForwardX11 no",
    ]
    with atomic_write(known_hosts) as draft:
        draft.write_bytes(f"{_ALIAS} ".encode() + host_key().export_public_key())
    return "\n".join(lines)


def _literal(text: str) -> str:
    if not text.isprintable() or "${" in text:
        raise SandboxError(f"ssh's configuration has no way to write this path: {text!r}")
    return text.replace("%", "%%")


def _for_shell(path: Path | str) -> str:
    """Quote a word with backslashes, since ssh checks quotes by other rules than the shell."""
    return re.sub(r"[^\w%/.\x80-\U0010ffff-]", r"\\\g<0>", _literal(str(path)))


def _quoted(path: Path) -> str:
    return '"' + _literal(str(path)).replace("\\", "\\\\").replace('"', '\\"') + '"'
