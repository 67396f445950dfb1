"""The imports that generated code needs, taken from the module that it was generated from."""

import ast
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple


class Origin(NamedTuple):
    module: str | None  # Absolute. None for a plain `import NAME`.
    name: str
    type_checking: bool = False  # It is imported only under `if TYPE_CHECKING`.


def origins(path: Path, tree: ast.Module) -> dict[str, Origin]:
    """Where another module can get each global name of the module at `path`."""
    here, package = ".".join(path.with_suffix("").parts), ".".join(path.parent.parts)
    found = {}

    def visit(body: list[ast.stmt], *, type_checking: bool) -> None:
        for node in body:
            match node:
                case ast.If(test=ast.Name("TYPE_CHECKING")):
                    visit(node.body, type_checking=True)
                case ast.Import(names=aliases):
                    for alias in aliases:
                        bound = alias.asname or alias.name.partition(".")[0]
                        found[bound] = Origin(None, alias.name, type_checking)
                case ast.ImportFrom(module=module, names=aliases, level=level):
                    module = resolve_name("." * level + (module or ""), package)
                    for alias in aliases:
                        origin = Origin(module, alias.name, type_checking)
                        found[alias.asname or alias.name] = origin
                case (
                    ast.Assign(targets=[ast.Name(name)])
                    | ast.AnnAssign(target=ast.Name(name))
                    | ast.ClassDef(name=name)
                    | ast.FunctionDef(name=name)
                ):
                    found[name] = Origin(here, name, type_checking)

    visit(tree.body, type_checking=False)
    return found


def global_names(code: str) -> set[str]:
    """The names that `code` may read from its module, those in quoted annotations included."""
    names: set[str] = set()

    def visit(node: ast.AST, local: set[str], *, in_annotation: bool = False) -> None:
        match node:
            case ast.Name(name) if name not in local:
                names.add(name)
            case ast.Constant(str(text)) if in_annotation:
                visit(ast.parse(text), local, in_annotation=True)
            case ast.Subscript(value=ast.Name("Literal")):
                in_annotation = False
        for field, value in ast.iter_fields(node):
            hidden = local
            if isinstance(node, ast.FunctionDef) and field == "body":
                hidden = {arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    annotates = in_annotation or field in ("annotation", "returns")
                    visit(child, hidden, in_annotation=annotates)

    visit(ast.parse(code), set())
    return names


def import_block(path: Path, needed: dict[str, Origin]) -> str:
    """The statements that bind each of these names in the module at `path`."""
    always, guarded = list[str](), list[str]()
    for bound, (module, name, type_checking) in sorted(needed.items()):
        line = f"from {_relative(module, path)} import {name}" if module else f"import {name}"
        if bound != name.partition(".")[0]:
            line += f" as {bound}"
        (guarded if type_checking else always).append(line)
    if guarded:
        always += ["from typing import TYPE_CHECKING", "if TYPE_CHECKING:"]
    return "\n".join(always + [f"    {line}" for line in guarded])


def _relative(module: str, path: Path) -> str:
    parts, package = module.split("."), path.parent.parts
    shared = max(n for n in range(len(package) + 1) if tuple(parts[:n]) == package[:n])
    return "." * (len(package) - shared + 1) + ".".join(parts[shared:]) if shared else module
