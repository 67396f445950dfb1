"""Keeping the guest from choosing which of the host's files a download replaces.

A file goes into a destination folder under one name, but a folder merges with it, and so can
replace anything there. The guest decides which of the two it sends.
"""

import errno
import logging
import os
from typing import Literal

from ...disk.unpack import Destination
from ...wire.errors import InvalidArgument, os_error
from ...wire.files import Entry

log = logging.getLogger("vsock_rpc")

Expect = Literal["file", "dir"]

_WORDS = {"file": "a file", "dir": "a folder", "symlink": "a symlink", "fifo": "a FIFO"}
_ERRNOS = {("dir", "file"): errno.EISDIR, ("file", "dir"): errno.ENOTDIR}
_MAX_NAMED = 5


class Expectation:
    """Enforces one download's `expect` or, if it has none, reports what a merge replaced."""

    def __init__(self, expect: Expect | None, source: bytes, to: Destination) -> None:
        if expect not in (None, "file", "dir"):
            raise InvalidArgument(f"expect is 'file', 'dir' or None, not {expect!r}")
        self._expect = expect
        self._source = source
        self._to = to
        self._named: list[str] = []
        self._count = 0

    def check(self, top: Entry) -> None:
        if self._expect is None:
            return
        if top.type != self._expect:
            message = f"Is {_WORDS.get(top.type, 'a special file')}, and not {_WORDS[self._expect]}"
            code = _ERRNOS.get((top.type, self._expect), errno.EINVAL)
            raise os_error(code, "download", self._source, message)
        if os.path.islink(self._to.path):  # An earlier download may have put it there.
            message = "Is a symlink: name its target, or end a folder's name with /"
            raise os_error(errno.ELOOP, "download", self._to.path, message)

    def note_replaced(self, path: bytes) -> None:
        self._count += 1
        if self._count <= _MAX_NAMED:
            self._named.append(repr(os.fsdecode(path)))

    def warn_if_replaced(self) -> None:
        # A source such as `x/.` has no name, and asks for a merge. With `into`, a folder too goes
        # under the one name that the caller gave.
        if self._count and self._expect is None and self._to.name and not self._to.into:
            # Not `warnings.warn`, which raises in a program that treats warnings as errors.
            log.warning(
                "%r is a folder in the guest, and replaced %s in %r: %s. "
                'Pass expect="dir" if that is meant, or expect="file" to prevent it',
                os.fsdecode(self._source),
                "a file" if self._count == 1 else f"{self._count} files",
                os.fsdecode(self._to.path),
                ", ".join(self._named) + (" and more" if self._count > _MAX_NAMED else ""),
            )
