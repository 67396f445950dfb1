"""The names of images in registries."""

import re
from collections.abc import Iterable
from pathlib import Path

LIKE_A_FILE = re.compile(r"^[./~]|\.(sqfs|squashfs|ext4|img|tar|tgz|gz|xz|zst)$")

_REFERENCE = re.compile(
    r"(?P<name>(?:[\w.-]+(?::\d+)?/|\[::1\](?::\d+)?/)?[a-z0-9][a-z0-9._/-]*)"
    r"(?::(?P<tag>\w[\w.-]*))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)


def is_reference(source: str) -> bool:
    """Whether to pull `source`. Not if it exists as a file, or looks like a mistyped file name."""
    if source.startswith("docker://"):
        return bool(_REFERENCE.fullmatch(source.removeprefix("docker://")))
    plausible = _REFERENCE.fullmatch(source) and not LIKE_A_FILE.search(source)
    return bool(plausible) and not Path(source).exists()


def split(reference: str) -> tuple[str, str]:
    """Its repository's name, and its digest or else its tag."""
    parts = _REFERENCE.fullmatch(reference.removeprefix("docker://"))
    assert parts
    return parts["name"], parts["digest"] or parts["tag"] or "latest"


def full_name(reference: str) -> str:
    """An image's name with its registry in front, as Docker reads it."""
    first, slash, rest = reference.removeprefix("docker://").partition("/")
    if not (slash and (first == "localhost" or set(first) & set(".:"))):
        first, rest = "docker.io", first + slash + rest
    return f"{first}/{'library/' * (first == 'docker.io' and '/' not in rest)}{rest}"


def is_among(reference: str, registries: Iterable[str]) -> bool:
    """Whether one of these, each a registry or a path in one, has that image."""
    name = full_name(reference)
    starts = (start.strip().removeprefix("https://").rstrip("/") for start in registries)
    untagged = re.sub(r"(:[^/:@]*)?(@.*)?$", "", name, count=1)
    return ".." not in name and any(s == name or f"{untagged}/".startswith(f"{s}/") for s in starts)
