"""Run in each new kernel, before any code of a user's."""

import json
import os
from typing import Any

import matplotlib.pyplot  # noqa: F401  A template's snapshot then has the slow part behind it.
import pandas
from IPython import get_ipython
from IPython.core.formatters import BaseFormatter

MAX_CELLS = 100_000

replaced: dict[str, str | None] = {}


def set_env(env: dict[str, str]) -> None:
    """For one run of code."""
    replaced.update({name: os.environ.get(name) for name in env})
    os.environ.update(env)


def restore_env() -> None:
    while replaced:
        name, value = replaced.popitem()
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def columns(frame: Any) -> dict[str, object] | None:
    if frame.size > MAX_CELLS:
        return None
    as_json = {"orient": "values", "date_format": "iso", "default_handler": str}
    return {str(name): json.loads(column.to_json(**as_json)) for name, column in frame.items()}


formatter = BaseFormatter(format_type="e2b/data", print_method="_repr_e2b_data_")
formatter._return_type = dict
formatter.for_type(pandas.DataFrame, columns)
get_ipython().display_formatter.formatters["e2b/data"] = formatter
get_ipython().run_line_magic("colors", "nocolor")
get_ipython().keelvm_set_env, get_ipython().keelvm_restore_env = set_env, restore_env
