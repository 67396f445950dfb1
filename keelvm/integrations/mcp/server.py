"""Serving the tools on stdio."""

import functools
import inspect
import signal
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from keelvm import SandboxError, VmOptions
from vsock_rpc import GuestError, GuestLost, __version__

from .desktop import Desktop
from .session import Session
from .tools import Checkpoints, Commands, Files

_INSTRUCTIONS = "These tools work in a Linux VM of your own, apart from the user's machine."


async def serve(name: str | None, options: VmOptions, *, has_desktop: bool) -> None:
    """Until the client closes stdin. The sandbox boots meanwhile, and is not waited for."""
    rules = ", ".join(rule.partition("=")[0] for rule in options.get("allow") or ())
    instructions = _INSTRUCTIONS + f" It may reach these hosts: {rules}." * bool(rules)
    server = MCPServer(
        "keelvm", instructions=instructions, version=__version__, log_level="WARNING"
    )
    session = Session(name, options)
    commands, files, saves = Commands(session), Files(session), Checkpoints(session)
    tools: list[Callable[..., Awaitable[Any]]] = [commands.run]
    tools += [commands.start_job, commands.read_job, commands.stop_job]
    tools += [files.read_file, files.write_file, files.edit_file]
    if not options.get("mounts"):  # The host's folders cannot be taken back.
        tools += [saves.checkpoint, saves.roll_back]
    if has_desktop:
        tools += Desktop(session).tools()
    for tool in tools:
        server.add_tool(_explained(tool), description=inspect.getdoc(tool), structured_output=False)

    async def close_on_signal() -> None:
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
            number = await anext(signals)
            await session.close()
        # No cancel ends the thread that reads stdin.
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    async with anyio.create_task_group() as group:
        group.start_soon(close_on_signal)
        group.start_soon(session.prepare)
        try:
            await server.run_stdio_async()
        finally:
            await session.close()
        group.cancel_scope.cancel()


def _explained(tool: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """The SDK keeps the text of any other exception from the model."""

    @functools.wraps(tool)
    async def call(**arguments: Any) -> Any:
        try:
            return await tool(**arguments)
        except GuestLost as error:
            raise ToolError(
                f"{error}. If the sandbox is broken, roll back to a checkpoint."
            ) from None
        except (SandboxError, GuestError, OSError, ValueError) as error:
            raise ToolError(str(error)) from None

    return call
