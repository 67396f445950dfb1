"""The files that go into the agent's home: the user's own, without secrets, and ours over them."""

import json
import logging
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import SandboxError
from .spec import Spec

log = logging.getLogger("keelvm")

MAX_SIZE = 256 << 20
MAX_FILES = 20_000

# Settings that hold credentials, whichever agent they are for.
_SECRET_KEY = re.compile(
    r"(?i)env|environment|.*(?:(?:api|access|private)[_-]?key|token|password|headers)"
    r"|.*(?:secret|credential).*"
)
_SKIPPED = re.compile(
    r"\.git|\.env\..*|.*\.env|\.envrc|\.npmrc|\.netrc|node_modules|\.venv|.*\.(?:pem|key)"
    r"|\.?(?:auth|token|credentials|client_secret.*)\.json"
)


def write(spec: Spec, into: Path, words: Mapping[str, str], keys: Sequence[str]) -> None:
    """`words` are replaced in our settings. No file that holds one of the `keys` is written."""
    logins = {_stamp(path) for name in spec.logins if (path := _on_host(spec, name)).is_file()}
    tables: dict[str, dict[str, Any]] = {}
    found = (pair for top in spec.bring for pair in _files(_on_host(spec, top), top, set()))
    size = 0
    for count, (source, name) in enumerate(found):
        if (size := size + source.stat().st_size) > MAX_SIZE or count >= MAX_FILES:
            raise SandboxError(
                f"with {source}, your files for this agent are over {MAX_SIZE >> 20} MiB "
                f"or {MAX_FILES} in number"
            )
        if _stamp(source) in logins:
            continue
        data = source.read_bytes()
        if is_table := name in spec.bring and name.endswith((".json", ".jsonc", ".toml")):
            table = _without_secrets(_parse(source, data), spec.drop)
            data = _encode(name, table)
        if any(key.encode() in data for key in keys):
            log.warning("%s holds your key, so it stays behind", source)
        elif is_table and isinstance(table, dict):
            tables[name] = table
        else:
            _save(into / name, data).chmod(0o755 if os.access(source, os.X_OK) else 0o644)
    for name, ours in spec.settings.items():
        tables[name] = _merged(tables.get(name, {}), _filled(ours, words))
    for name, table in tables.items():
        _save(into / name, _encode(name, table))


def _on_host(spec: Spec, name: str) -> Path:
    top, _, rest = name.partition("/")
    moved = os.environ.get(spec.moved.get(top, ""))
    return Path(moved).expanduser() / rest if moved else Path.home() / name


def _files(path: Path, name: str, above: set[tuple[int, int]]) -> Iterator[tuple[Path, str]]:
    """Links are followed, since people keep these in a repository of dotfiles."""
    if path.is_file():
        yield path, name
    elif path.is_dir() and _stamp(path) not in above:
        for entry in sorted(path.iterdir()):
            if not (_SKIPPED.fullmatch(entry.name) or _SKIPPED.fullmatch(entry.resolve().name)):
                yield from _files(entry, f"{name}/{entry.name}", above | {_stamp(path)})


def _stamp(path: Path) -> tuple[int, int]:
    return (status := path.stat()).st_dev, status.st_ino


def _parse(source: Path, data: bytes) -> object:
    import pyjson5  # Several agents allow comments. It is of an extra, which is checked for first.

    try:
        text = data.decode("utf-8-sig")
        if source.suffix == ".toml" or not text.strip():
            return tomllib.loads(text)
        return pyjson5.loads(text)
    except pyjson5.Json5Exception as error:  # Its other arguments have the values, so no str().
        raise SandboxError(f"cannot read your settings in {source}: {error.message}") from None
    except (ValueError, RecursionError) as error:
        raise SandboxError(f"cannot read your settings in {source}: {error}") from None


def _encode(name: str, table: Any) -> bytes:
    if not name.endswith(".toml"):
        return json.dumps(table, indent=2).encode()
    import tomli_w

    return tomli_w.dumps(table).encode()


def _without_secrets(value: object, drop: Sequence[str]) -> object:
    if isinstance(value, list):
        return [_without_secrets(item, drop) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_secrets(item, drop)
        for key, item in value.items()
        if key not in drop and not _SECRET_KEY.fullmatch(key)
    }


def _filled(value: Any, words: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {_filled(key, words): _filled(item, words) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, words) for item in value]
    if isinstance(value, str):
        return re.sub(r"\{\w+\}", lambda found: words.get(found[0], found[0]), value)
    return value


def _merged(theirs: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    both = {key for key in theirs.keys() & ours if {type(theirs[key]), type(ours[key])} == {dict}}
    return theirs | ours | {key: _merged(theirs[key], ours[key]) for key in both}


def _save(path: Path, data: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path
