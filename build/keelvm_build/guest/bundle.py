"""Imports from one file that is read into memory, in place of a search for each module."""

import builtins
import marshal
import sys
from _frozen_importlib import ModuleSpec
from _thread import RLock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

LIB = __file__.rpartition("/")[0]
_compile = compile


class Bundle:
    def __init__(self, program: str) -> None:
        with open(f"{LIB}/{program}.bundle", "rb") as file:
            self._modules, self._deferred, self.compiled = marshal.loads(file.read())
        self._turn = RLock()

    def find_spec(self, name: str, *_: object) -> "Any":
        if name not in self._modules:
            return None
        spec = ModuleSpec(name, self)  # type: ignore[arg-type]
        if self._modules[name][0]:  # A package. Its extension modules are files.
            spec.submodule_search_locations = [f"{LIB}/{name.replace('.', '/')}"]
        return spec

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        if module.__name__ not in self._deferred:
            self._run(vars(module))
            return
        names = dict(vars(module))  # Apart, so that no other thread sees it half filled.

        def on_use(name: str) -> object:
            with self._turn:
                # Each `from module import name` asks for the path.
                if name != "__path__" and module.__name__ in self._modules:
                    self._run(names)
            if name not in names:
                raise AttributeError(name)
            return names[name]

        vars(module)["__getattr__"] = on_use

    def compile(self, *args: "Any", **options: "Any") -> "Any":
        """attrs and typing generate code as they are imported, the same at each boot."""
        known = not options and isinstance(args[0], str) and self.compiled.get(args)
        return known or _compile(*args, **options)

    def _run(self, names: "dict[str, Any]") -> None:
        exec(marshal.loads(self._modules.pop(names["__name__"])[1]), names)


def load(program: str) -> "ModuleType":
    sys.meta_path.insert(0, bundle := Bundle(program))
    builtins.compile = bundle.compile
    __import__(program)
    builtins.compile = _compile
    bundle.compiled.clear()
    return sys.modules[program]
