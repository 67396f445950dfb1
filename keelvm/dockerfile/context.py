"""A build's inputs on the host: the Dockerfile, and the folder less what `.dockerignore` lists."""

import hashlib
import os
import posixpath
import re
import stat
import tarfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, NamedTuple

from ..errors import SandboxError

MAX_TEXT = 1 << 20


class _Pattern(NamedTuple):
    parts: list[str]  # For `fnmatch`, but that `**` stands for any number of folders.
    keeps: bool  # It began with `!`.


def read_text(path: Path) -> str:
    """Without a BOM, and with LF for CRLF."""
    if not path.is_file():
        raise SandboxError(f"there is no file {path}")
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT + 1)
    except UnicodeDecodeError as error:
        raise SandboxError(f"{path}: save it as UTF-8 ({error})") from None
    if "\0" in text:
        raise SandboxError(f"{path}: save it as UTF-8 (it has a NUL)")
    if len(text) > MAX_TEXT:
        raise SandboxError(f"{path}: larger than 1 MiB")
    return text


def read_inside(folder: Path, path: Path) -> str:
    """As `read_text`. A link in a stranger's folder must not bring in a file of the user's."""
    is_theirs = path.parent.resolve().is_relative_to(folder.resolve())
    if is_theirs and not path.resolve().is_relative_to(folder.resolve()):
        raise SandboxError(f"{path} is a link that leads out of {folder}")
    return read_text(path)


def pack(folder: Path, dockerfile: Path, out: IO[bytes]) -> str:
    """Write the context as a tar, and return a digest of it that leaves out times and owners.

    Links are packed as links, so nothing outside the folder is read.
    """
    lists = dockerfile.with_name(f"{dockerfile.name}.dockerignore"), folder / ".dockerignore"
    text = next((read_inside(folder, path) for path in lists if path.exists()), "")
    digest = hashlib.sha256()
    with tarfile.open(fileobj=out, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name, status in _walk(folder, _patterns(text)):
            info = tarfile.TarInfo(name)
            info.mode, info.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
            if stat.S_ISREG(status.st_mode):
                with open(os.open(folder / name, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                    content, info.size = (
                        hashlib.file_digest(file, "sha256").hexdigest(),
                        file.tell(),
                    )
                    file.seek(0)
                    tar.addfile(info, file)
            else:
                is_link = stat.S_ISLNK(status.st_mode)
                content = info.linkname = os.readlink(folder / name) if is_link else ""
                info.type = tarfile.SYMTYPE if is_link else tarfile.DIRTYPE
                tar.addfile(info)
            digest.update(os.fsencode(f"{name}\0{status.st_mode}\0{content}\0"))
    return digest.hexdigest()


def _patterns(text: str) -> list[_Pattern]:
    patterns = []
    for line in text.split("\n"):
        if not line.startswith("#") and (pattern := line.strip().removeprefix("!").strip()):
            # In Docker's syntax `[^a]` is what is not `a`, and a backslash escapes.
            pattern = re.sub(r"\\(.)", r"[\1]", pattern.replace("[^", "[!"))
            parts = posixpath.normpath("/" + pattern.lstrip("/"))[1:].split("/")
            if parts[0].startswith("**") and parts[0] != "**":
                parts.insert(0, "**")
            patterns.append(_Pattern(parts, line.strip().startswith("!")))
    return patterns


def _walk(top: Path, patterns: list[_Pattern]) -> Iterator[tuple[str, os.stat_result]]:
    """Files, folders and links in a fixed order. The last pattern that matches decides."""
    # With each folder go, for each pattern, the counts of its parts that the path so far matches.
    pending = [("", [_skip_stars(pattern, {0}) for pattern in patterns])]
    while pending:
        folder, before = pending.pop()
        for name in sorted(os.listdir(top / folder)):
            states = [_step(p, state, name) for p, state in zip(patterns, before, strict=True)]
            matched = [p for p, s in zip(patterns, states, strict=True) if len(p.parts) in s]
            is_kept = not matched or matched[-1].keeps
            status = os.lstat(top / (path := folder + name))
            if is_kept and stat.S_IFMT(status.st_mode) in (
                stat.S_IFREG,
                stat.S_IFDIR,
                stat.S_IFLNK,
            ):
                yield path, status
            may_keep_more = any(p.keeps and s for p, s in zip(patterns, states, strict=True))
            if stat.S_ISDIR(status.st_mode) and (is_kept or may_keep_more):
                pending.append((f"{path}/", states))


def _step(pattern: _Pattern, counts: set[int], name: str) -> set[int]:
    """A pattern that has matched a folder matches all that is in it."""
    after = set()
    for count in counts:
        if count == len(pattern.parts) or pattern.parts[count] == "**":
            after.add(count)
        elif fnmatchcase(name, pattern.parts[count]):
            after.add(count + 1)
    return _skip_stars(pattern, after)


def _skip_stars(pattern: _Pattern, counts: set[int]) -> set[int]:
    for count, part in enumerate(pattern.parts):
        if part == "**" and count in counts:
            counts.add(count + 1)
    return counts
