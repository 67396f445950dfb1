"""Finding the places where our code uses a stand-in, by reading its source."""

import ast
import sys
from collections.abc import Container, Iterator

from hollow import Hollow  # type: ignore[import-not-found]


def find(source: bytes, stand_ins: Container[str]) -> list[tuple[int, str]]:
    """The line and the name of each use. The program must have been imported.

    It follows imports and dotted names, and cannot see a name that is given to `getattr`.
    """
    found = {
        (line, used)
        for line, name in _imported_names(ast.parse(source))
        if (used := _stand_in_part(name, stand_ins))
    }
    return sorted(found)


def _imported_names(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """Each full name that the code takes from an absolute import."""
    bound = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                bound[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                bound[alias.asname or alias.name] = name = f"{node.module}.{alias.name}"
                yield alias.lineno, name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            inner: ast.expr = node
            suffix = ""
            while isinstance(inner, ast.Attribute):
                suffix = f".{inner.attr}{suffix}"
                inner = inner.value
            if isinstance(inner, ast.Name) and inner.id in bound:
                yield node.lineno, bound[inner.id] + suffix


def _stand_in_part(name: str, stand_ins: Container[str]) -> str | None:
    """The beginning of a dotted name that comes from a stand-in, if any does."""
    path, *parts = name.split(".")
    value: object = sys.modules.get(path)
    for part in parts:
        parent, path = path, f"{path}.{part}"
        if path in sys.modules:  # A package that is a stand-in can have real modules.
            value = sys.modules[path]
        elif parent in stand_ins or isinstance(value := getattr(value, part, None), Hollow):
            return path
    return None
