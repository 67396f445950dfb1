"""The committed output of build/codegen, and the part of it that finds imports."""

import ast
from pathlib import Path

import pytest

from codegen import imports
from codegen.__main__ import GENERATORS
from codegen.formatting import ROOT


@pytest.mark.parametrize("generate", GENERATORS, ids=lambda generate: generate.__module__)
def test_no_generated_file_is_stale(generate):
    files = generate()
    assert files
    for path, text in files.items():
        assert (ROOT / path).read_text() == text, f"{path} is stale: run `make generate`"


def test_imports_follow_those_of_the_source():
    source = """
import os.path
from ..other import Real as Alias, name, unused
LIMIT = 1
if TYPE_CHECKING:
    from elsewhere import Late
"""
    code = "def f(name: 'Late', b: Alias = LIMIT, c: Literal['unused'] = os.sep): return name"
    known = imports.origins(Path("top/a/source.py"), ast.parse(source))
    needed = {name: known[name] for name in imports.global_names(code) & known.keys()}
    assert imports.import_block(Path("top/b/target.py"), needed).splitlines() == [
        "from ..other import Real as Alias",
        "from ..a.source import LIMIT",
        "import os.path",
        "from typing import TYPE_CHECKING",
        "if TYPE_CHECKING:",
        "    from elsewhere import Late",
    ]
