"""`@FILE`, which stands for the rules in that file: one on each line, with `#` comments."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from ..errors import SandboxError
from . import rules

T = TypeVar("T")

MAX_SIZE = 1 << 20

_COMMENT = re.compile(r"(?<!\S)#.*")  # A path may have a # in the middle of a word.


def parse_all(texts: Iterable[str], parse: Callable[[str], T]) -> list[T]:
    """`parse` each rule that the texts give or name."""
    parsed: list[T] = []
    for text in texts:
        is_file = text.startswith("@")
        parsed += _parse_file(text.removeprefix("@"), parse) if is_file else [parse(text)]
    return parsed


def parse_rules(given: Iterable[str | rules.Rule]) -> list[rules.Rule]:
    """A server passes on rules that it has parsed and checked."""
    return [
        rule
        for one in given
        for rule in ([one] if isinstance(one, rules.Rule) else parse_all([one], rules.parse))
    ]


def locate(text: str, find: Callable[[str], Path]) -> str:
    """The same rule or `@FILE`, with its path replaced by what `find` returns."""
    start, mark, file = text.partition("@" if text.startswith("@") else ",ca=")
    return f"{start}{mark}{find(file)}" if mark else text


def _parse_file(name: str, parse: Callable[[str], T]) -> list[T]:
    if not name:
        raise SandboxError("write a file of rules as @FILE, with no space after the @")
    path, parsed = Path(name).expanduser(), []
    try:
        with open(path, encoding="utf-8-sig") as file:
            content = file.read(MAX_SIZE + 1)
    except UnicodeDecodeError as error:
        raise SandboxError(f"{path}: save it as UTF-8 ({error})") from None
    if len(content) > MAX_SIZE:
        raise SandboxError(f"{path}: larger than 1 MiB")
    lines = (_COMMENT.sub("", line).strip() for line in content.split("\n"))
    numbers = {text: number for number, text in enumerate(lines, 1) if text}
    if len(numbers) > rules.MAX_RULES:
        raise SandboxError(f"{path}: a sandbox takes up to {rules.MAX_RULES} rules")
    for text, number in sorted(numbers.items(), key=lambda item: item[1]):
        try:
            if text.startswith("@"):
                raise SandboxError("a file of rules cannot name another")
            parsed.append(parse(locate(text, lambda ca: path.parent / Path(ca).expanduser())))
        except (SandboxError, OSError) as error:
            raise SandboxError(f"{path}, line {number}: {error}") from None
    return parsed
