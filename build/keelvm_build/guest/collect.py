"""Bundle exactly the modules that one of the guest's programs imports.

Usage: python -S collect.py DESTINATION PROGRAM OUR_PACKAGES LIBRARIES

It prints the stand-ins that the program imported, and fails if our code uses one.
"""

import builtins
import marshal
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

import hollow  # type: ignore[import-not-found]  # noqa: F401  (To be bundled.)
from stand_ins import ALWAYS, DEFERRED, STAND_INS  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, ModuleType
    from typing import Any

# The interpreter needs these before it runs any script.
_AS_FILES = ("encodings", "encodings.aliases", "encodings.utf_8", "linecache")
_compile = compile
_compiled: "dict[object, CodeType]" = {}


class _StandIns(dict[str, str]):
    def __init__(self, sources: dict[str, str]) -> None:
        super().__init__(sources)
        self.imported: set[str] = set()

    def find_spec(self, name: str, path: "Any", *_: object) -> ModuleSpec | None:
        if name not in self:
            return None
        spec = ModuleSpec(name, self)  # type: ignore[arg-type]
        if real := PathFinder.find_spec(name, path):  # A package keeps its modules.
            spec.submodule_search_locations = real.submodule_search_locations
        return spec

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        self.imported.add(module.__name__)
        exec(self[module.__name__], vars(module))


def _remember(*args: "Any", **options: "Any") -> "Any":
    code = _compile(*args, **options)
    if not options and isinstance(args[0], str):
        _compiled[args] = code
    return code


def _bytecode(name: str, source: str | bytes) -> bytes:
    filename = name.replace(".", "/") + ".py"
    return marshal.dumps(_compile(source, filename, "exec", dont_inherit=True, optimize=2))


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _write(path: str, content: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(content)


def _problems(
    program: str, ours: str, modules: "dict[str, ModuleType]", stand_ins: _StandIns
) -> list[str]:
    import uses  # type: ignore[import-not-found]

    listed = {*STAND_INS.get(program, ()), *DEFERRED.get(program, ())}
    problems = [
        f"stand_ins.py lists {name}, which {program} does not import"
        for name in sorted(listed - modules.keys() - stand_ins.imported)
    ]
    for module in modules.values():
        if (path := vars(module).get("__file__") or "").startswith(f"{ours}/"):
            problems += [
                f"{os.path.relpath(path, ours)}:{line}: {name} comes from a stand-in; "
                "do without it, or take its module off the list in stand_ins.py"
                for line, name in uses.find(_read(path), stand_ins)
            ]
    return problems


def main() -> None:
    destination, program, ours, libraries = sys.argv[1:]
    scripts, sys.path[:1] = sys.path[0], [ours, libraries]
    sys.meta_path.insert(0, stand_ins := _StandIns(ALWAYS | STAND_INS.get(program, {})))
    builtins.compile = _remember
    __import__(program)
    builtins.compile = _compile
    modules = dict(sys.modules)  # Taken before this script imports anything more for itself.
    imported = sorted(stand_ins.imported)
    sys.path.append(scripts)
    if problems := _problems(program, ours, modules, stand_ins):
        sys.exit("\n".join(problems))
    print(*imported)

    from importlib.util import MAGIC_NUMBER

    header = MAGIC_NUMBER + b"\1".ljust(12, b"\0")  # Never to be checked against a source.
    loader = _bytecode("bundle", _read(os.path.join(os.path.dirname(__file__), "bundle.py")))
    _write(f"{destination}/bundle.pyc", header + loader)
    bundled = {
        name: (hasattr(modules.get(name), "__path__"), _bytecode(name, source))
        for name, source in stand_ins.items()
    }
    for name, module in modules.items():
        path, spec = vars(module).get("__file__"), vars(module).get("__spec__")
        if not path or not spec or spec.name != name or spec.origin == "frozen":
            continue
        is_package = spec.submodule_search_locations is not None
        stem = f"{destination}/{name.replace('.', '/')}{'/__init__' * is_package}"
        if path.endswith(".so"):
            _write(f"{stem}.so", _read(path))
        elif name in _AS_FILES:
            _write(f"{stem}.pyc", header + _bytecode(name, _read(path)))
        elif name != "stand_ins":
            bundled[name] = is_package, _bytecode(name, _read(path))
    deferred = frozenset(DEFERRED.get(program, ()))
    _write(f"{destination}/{program}.bundle", marshal.dumps((bundled, deferred, _compiled)))


if __name__ == "__main__":
    main()
