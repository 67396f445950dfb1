"""Reading a TOML file that a person wrote, with errors that name the file and the key."""

import encodings.utf_8_sig  # noqa: F401  The guest's runtime has only what is imported.
import re
import tomllib
from typing import TypeVar, get_args

import msgspec

MAX_SIZE = 64 << 10
MAX_KEY_PARTS = 64  # tomllib's time grows with the square of their number.

T = TypeVar("T", bound=msgspec.Struct)

_KEY_PART = r"""[ \t]*(?:[A-Za-z0-9_-]+|'[^'\n]*'|"(?:[^"\\\n]|\\.)*")[ \t]*"""
_LONG_KEY = re.compile(rf"(?:\.{_KEY_PART}){{{MAX_KEY_PARTS}}}")
_WORDS = {
    "str": "a string",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}


def decode(data: bytes, kind: type[T]) -> T:
    """Raises `ValueError`, to which the caller adds the file's name."""
    if len(data) > MAX_SIZE:
        raise ValueError(f"larger than {MAX_SIZE} bytes")
    try:
        table = _parse(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"save it as UTF-8 ({error})") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    _check_keys(table, kind, "")
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise ValueError(_reword(str(error))) from None


def _parse(text: str) -> dict[str, object]:
    if key := _LONG_KEY.search(text):
        line = text.count("\n", 0, key.start()) + 1
        raise ValueError(f"line {line} has a dotted name of more than {MAX_KEY_PARTS} parts")
    return tomllib.loads(text)


def _check_keys(table: dict[str, object], kind: type[msgspec.Struct], prefix: str) -> None:
    for key, value in table.items():
        if key not in kind.__struct_fields__:
            known = ", ".join(kind.__struct_fields__)
            raise ValueError(f"unknown key `{prefix}{key}`: expected one of {known}")
        for inner in get_args(kind.__annotations__[key]):
            if isinstance(value, dict) and hasattr(inner, "__struct_fields__"):
                _check_keys(value, inner, f"{prefix}{key}.")


def _reword(message: str) -> str:
    """msgspec speaks of JSON's types and paths."""
    problem, _, key = message.partition(" - at `$.")
    if problem.startswith("Expected"):
        problem = re.sub(r"`([a-z |]+)`", lambda found: _in_words(found[1]), "e" + problem[1:])
    problem = problem.replace("Object missing required field", "missing key")
    return f"`{key}: {problem}" if key else problem


def _in_words(types: str) -> str:
    return " or ".join(_WORDS.get(name, name) for name in types.split(" | ") if name != "null")
