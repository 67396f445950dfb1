"""Rewrite every generated file. `make generate` runs this."""

from collections.abc import Callable, Mapping
from pathlib import Path

from . import blocking, options, syscalls
from .formatting import ROOT

# Each returns its files' text, by their paths from the repository's root.
GENERATORS: list[Callable[[], Mapping[Path, str]]] = [
    options.generate,
    blocking.generate,
    syscalls.generate,
]


def main() -> None:
    for generate in GENERATORS:
        for path, text in generate().items():
            (ROOT / path).write_text(text)


if __name__ == "__main__":
    main()
