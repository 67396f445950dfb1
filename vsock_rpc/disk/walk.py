"""Walking a tree with memory that follows its depth, not its size."""

import os
import re
import stat
from collections.abc import Callable, Generator, Sequence
from fnmatch import translate
from typing import Any

TYPES = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "dir",
    stat.S_IFLNK: "symlink",
    stat.S_IFIFO: "fifo",
    stat.S_IFSOCK: "socket",
    stat.S_IFCHR: "device",
    stat.S_IFBLK: "device",
}

Item = os.DirEntry[bytes]


def walk(
    top: bytes,
    *,
    depth: int | None = None,
    skip: Callable[[Item], bool] | None = None,
    strict: bool = True,
) -> Generator[tuple[int, Item], None, None]:
    """Each entry with its depth, a folder before its content. Symlinks are not followed.

    Unless `strict`, a folder that cannot be read counts as empty.
    """
    stack: list[Any] = [os.scandir(top)]
    try:
        while stack:
            if (item := next(stack[-1], None)) is None:
                stack.pop().close()
            elif not (skip and skip(item)):
                yield len(stack), item
                if len(stack) != depth and item.is_dir(follow_symlinks=False):
                    try:
                        stack.append(os.scandir(item.path))
                    except OSError as error:
                        if strict and not isinstance(error, FileNotFoundError):
                            raise
    finally:
        for scan in stack:
            scan.close()


def matcher(pattern: bytes) -> Callable[[bytes], object]:
    return re.compile(translate(pattern.decode("latin-1")).encode("latin-1")).match


def excluder(top: bytes, patterns: Sequence[bytes]) -> Callable[[Item], bool] | None:
    """A pattern matches a name or, with a slash in it, a path from the top.

    With a slash at its end, it matches only folders.
    """
    start = len(os.path.join(top, b""))
    rules = []
    for pattern in patterns:
        stem = pattern.rstrip(b"/")
        bare = stem.removeprefix(b"**/")
        anchored = b"/" in bare
        path = stem.removeprefix(b"./").lstrip(b"/")
        rules.append((matcher(path if anchored else bare), anchored, stem != pattern))

    def excluded(item: Item) -> bool:
        return any(
            match(item.path[start:] if anchored else item.name)
            and (not only_folders or item.is_dir(follow_symlinks=False))
            for match, anchored, only_folders in rules
        )

    return excluded if rules else None
