"""Sizes and durations as people type them."""

import re

from .errors import InvalidArgument

_NUMBER = r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*"
_SIZE = re.compile(_NUMBER + r"(?:([kmgt])i?)?b?", re.ASCII | re.IGNORECASE)
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(_NUMBER + r"(ms|sec|min|[smhd])\s*", re.ASCII | re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes. As with docker, K, M, G and T are powers of 1,024, however they are spelled."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise InvalidArgument(f"{text!r} is not a size such as 512M or 1.5G")
    return int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))


def parse_duration(text: str) -> float:
    """Seconds."""
    rest = text.strip()
    if re.fullmatch(_NUMBER, rest, re.ASCII):
        return float(rest)
    if not rest or _DURATION.sub("", rest):
        raise InvalidArgument(f"{text!r} is not a duration such as 90, 30m or 1h30m")
    return sum(float(number) * _SECONDS[unit.lower()] for number, unit in _DURATION.findall(rest))


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"
