"""`keelvm mcp`."""

from functools import partial
from typing import Any

import anyio
import click

from ...config.options import to_stored
from ...errors import require_extra
from ...home import check_name
from .. import vm


@click.command()
@click.argument("name", required=False)
@click.option("--desktop", is_flag=True, help="Add the desktop's tools, as --image desktop does.")
@vm.options
def mcp(name: str | None, desktop: bool, **arguments: Any) -> None:
    """Give an MCP client a sandbox, on stdio. With a NAME, its files are kept."""
    require_extra("mcp", "mcp", ["mcp"])
    from ...integrations.mcp import server

    options = vm.take(arguments, name)
    to_stored(options)  # A mistake shows now, and not in a tool's answer.
    desktop |= options.get("image") == "desktop"
    anyio.run(partial(server.serve, name and check_name(name), options, has_desktop=desktop))
