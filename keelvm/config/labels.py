"""The `labels` option: the user's own notes on a sandbox, by which to find it."""

import re
from collections.abc import Mapping

from ..errors import SandboxError

MAX_LABELS = 256
MAX_VALUE = 4096

_KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9_./:-]{0,252}")
_NOT_IN_A_LINE = re.compile(r"[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def check(name: str, given: object) -> dict[str, str]:
    pairs = given.items() if isinstance(given, Mapping) else [(None, None)]
    if not all(isinstance(part, str) for pair in pairs for part in pair):
        raise TypeError(f"{name} is a dict of text, such as {{'task': '17'}}, not {given!r}")
    assert isinstance(given, Mapping)
    if len(given) > MAX_LABELS:
        raise SandboxError(f"a sandbox takes up to {MAX_LABELS} labels")
    for key, value in given.items():
        if not _KEY.fullmatch(key):
            raise SandboxError(
                f"a label's key is 1 to 253 of A-Z a-z 0-9 _ . / : -, "
                f"starting with a letter or digit: {key[:300]!r}"
            )
        if len(value) > MAX_VALUE or _NOT_IN_A_LINE.search(value):
            raise SandboxError(f"the label {key} must be one line of up to {MAX_VALUE} characters")
    return dict(given)


def changed(labels: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    """None removes a label."""
    return check("labels", {k: v for k, v in {**labels, **changes}.items() if v is not None})


def match(labels: Mapping[str, str], wanted: Mapping[str, str | None]) -> bool:
    """Whether all of `wanted` are there. None stands for any value."""
    return all(key in labels and value in (None, labels[key]) for key, value in wanted.items())
