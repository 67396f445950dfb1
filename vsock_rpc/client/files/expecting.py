"""Keeping the guest from choosing which of the host's files a download changes or leads to."""

import errno
import os
from contextlib import suppress
from typing import Literal

from ...disk.unpack import Destination, Screen
from ...wire.errors import InvalidArgument, os_error
from ...wire.files import Entry

Expect = Literal["file", "dir"]

_WORDS = {"file": "a file", "dir": "a folder", "symlink": "a symlink", "fifo": "a FIFO"}
_ERRNOS = {("dir", "file"): errno.EISDIR, ("file", "dir"): errno.ENOTDIR}
_MAX_NAMED = 5
_GIT = (
    "A download writes no git data into a folder that exists, since git would run its hooks and "
    "settings. To get the guest's commits, run `git bundle create /tmp/work.bundle --all` there, "
    "copy that file, and `git fetch` from it. To copy just the files, exclude .git"
)
_LINKS = (
    "A download takes no symlink that may lead out of it. Exclude those, or take them as they are "
    "with outside_links=True (--outside-links)"
)


class Expectation(Screen):
    """Screens one download. `check_complete` reports what was left out, once the rest is there."""

    def __init__(
        self, expect: Expect | None, source: bytes, to: Destination, *, outside_links: bool
    ) -> None:
        if expect not in (None, "file", "dir"):
            raise InvalidArgument(f"expect is 'file', 'dir' or None, not {expect!r}")
        self._expect = expect
        self._source = source
        self._to = to
        self._outside_links = outside_links
        self._is_inside_git = self._has_merged = False
        self._left_out: dict[str, list[bytes]] = {}  # By the reason.

    def check_top(self, top: Entry) -> None:
        to = self._to
        if self._expect and top.type != self._expect:
            message = f"Is {_WORDS.get(top.type, 'a special file')}, and not {_WORDS[self._expect]}"
            code = _ERRNOS.get((top.type, self._expect), errno.EINVAL)
            raise os_error(code, "download", self._source, message)
        if self._expect and os.path.islink(to.path):  # An earlier download may have put it there.
            message = "Is a symlink: name its target, or end a folder's name with /"
            raise os_error(errno.ELOOP, "download", to.path, message)
        if top.type == "symlink" and not self._outside_links:
            message = (
                "Is a symlink: follow it with follow=True (-L), or take it as it is with "
                "outside_links=True (--outside-links)"
            )
            raise os_error(errno.ELOOP, "download", self._source, message)
        # A source such as `x/.` has no name, and asks for a merge. With `into`, a folder goes
        # under the one name that the caller gave, as a file does.
        is_unasked = top.type == "dir" and to.name and not (self._expect or to.into)
        if is_unasked and os.path.isdir(to.path):
            message = (
                "Is a folder, which could replace any file in the destination. To merge the two, "
                'pass expect="dir" or end the source with /.'
            )
            raise os_error(errno.EISDIR, "download", self._source, message)
        self._is_inside_git = _is_inside_git(os.path.realpath(to.path))

    def admits(self, entry: Entry, folder: int, path: bytes, *, is_fresh: bool) -> bool:
        self._has_merged |= bool(entry.depth and not is_fresh)
        if entry.type == "symlink" and not (self._outside_links or _stays_inside(entry)):
            reason = _LINKS
        elif not self._is_inside_git and self._touches_git(entry, folder, is_fresh=is_fresh):
            reason = _GIT
        else:
            return True
        named = self._left_out.setdefault(reason, [])
        named += [path] * (len(named) <= _MAX_NAMED)
        return False

    def check_complete(self) -> None:
        said = []
        for reason, paths in self._left_out.items():
            names = ", ".join(repr(os.fsdecode(path)) for path in paths[:_MAX_NAMED])
            said.append(f"Left out {names}{' and more' * (len(paths) > _MAX_NAMED)}. {reason}")
        if said:
            message = ". ".join([*said, "All else was copied"])
            raise os_error(errno.EPERM, "download", self._source, message)

    def _touches_git(self, entry: Entry, folder: int, *, is_fresh: bool) -> bool:
        """Also a bare repository, a new `.git` that would take a folder over, and a hard link."""
        steps = entry.target.split(b"/") if entry.type == "hardlink" and self._has_merged else []
        if any(map(_is_named_git, steps)):
            return True
        return not is_fresh and (_is_named_git(entry.name) or _is_git_folder(entry.name, folder))


def _is_named_git(name: bytes) -> bool:
    return name.lower().rstrip(b". ") == b".git"  # As some filesystems read a name.


def _is_git_folder(path: bytes, folder: int | None = None) -> bool:
    with suppress(OSError):
        for name in (b"HEAD", b"objects", b"refs"):
            os.lstat(os.path.join(path, name), dir_fd=folder)
        return True
    return False


def _is_inside_git(path: bytes) -> bool:
    parent, name = os.path.split(path)
    return bool(name) and (_is_named_git(name) or _is_git_folder(path) or _is_inside_git(parent))


def _stays_inside(link: Entry) -> bool:
    """Only a target's first steps may go up: after a name, maybe a link's, `..` is anywhere."""
    steps = [step for step in link.target.split(b"/") if step not in (b"", b".")]
    up = steps.count(b"..")
    is_relative = not link.target.startswith(b"/") and b".." not in steps[up:]
    return is_relative and up < link.depth and not any(map(_is_named_git, steps))
