"""`--env-file`: the .env format, with nothing expanded."""

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

import click

MAX_SIZE = 2 << 20
MAX_BLANKS = 256  # In a row. The parser's time grows with the square of such a run.

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_TOO_MANY_BLANKS = re.compile(rf"(?<![^\S\n])[^\S\n]{{{MAX_BLANKS + 1}}}")


def read_env_file(path: Path) -> Iterator[tuple[str, str | None]]:
    from dotenv.parser import parse_stream  # Here, to keep it off every command's start.

    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_SIZE + 1)
    except UnicodeDecodeError as error:
        raise click.ClickException(f"{path}: save it as UTF-8 ({error})") from None
    if len(text) > MAX_SIZE:
        raise click.ClickException(f"{path}: larger than 2 MiB")
    if blanks := _TOO_MANY_BLANKS.search(text):
        line = text.count("\n", 0, blanks.start()) + 1
        raise click.ClickException(f"{path}, line {line}: more than {MAX_BLANKS} blanks in a row")
    for binding in parse_stream(io.StringIO(text)):
        if binding.error or (binding.key is not None and not _NAME.fullmatch(binding.key)):
            source = binding.original.string
            line = binding.original.line + source[: -len(source.lstrip())].count("\n")
            # The line itself is not shown, since it may hold a secret.
            raise click.ClickException(f"{path}, line {line}: expected NAME=value")
        if binding.key is not None:
            # As if it had come from the command line, so that no locale changes its bytes.
            yield binding.key, binding.value and os.fsdecode(binding.value.encode())
