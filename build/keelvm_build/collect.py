"""Run by the guest's own Python: copy out exactly the modules that PID 1 imports.

Usage: python -S collect.py DESTINATION FOLDER_TO_IMPORT_FROM...
"""

import sys


def main() -> None:
    destination, *folders = sys.argv[1:]
    sys.path[:1] = folders
    __import__("initd.boot.init")
    modules = dict(sys.modules)  # Taken before this script imports anything for itself.

    import os
    import py_compile
    import shutil

    for name, module in modules.items():
        source = getattr(module, "__file__", None)
        spec = getattr(module, "__spec__", None)
        if not source or not spec or spec.name != name or spec.origin == "frozen":
            continue
        stem = name.replace(".", "/") + ("/__init__" if hasattr(module, "__path__") else "")
        target = os.path.join(destination, stem)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if source.endswith(".so"):
            shutil.copyfile(source, target + ".so")
        else:
            py_compile.compile(
                source,
                target + ".pyc",
                dfile=stem + ".py",
                doraise=True,
                optimize=2,
                invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
            )


if __name__ == "__main__":
    main()
