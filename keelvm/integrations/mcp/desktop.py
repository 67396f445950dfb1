"""The tools for a desktop. Their docstrings are what the model is told."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from mcp.server.mcpserver import Image
from pydantic import Field

from .session import Session

_SETTLING = 10  # Seconds, at most, before the screenshot that follows an action.

Point = tuple[int, int]


class Desktop:
    """Each action answers with a screenshot, which spares the model a turn."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def tools(self) -> list[Callable[..., Awaitable[Any]]]:
        return [
            *(self.screenshot, self.click, self.move_mouse, self.drag, self.scroll),
            *(self.type_text, self.press_keys, self.open_url, self.list_windows),
            *(self.focus_window, self.read_clipboard, self.write_clipboard, self.view_url),
        ]

    async def screenshot(
        self,
        region: tuple[int, int, int, int] | None = None,
        wait: Annotated[float, Field(ge=0, le=120)] = 0,
    ) -> Any:
        """Look at the screen, or at a `region` of it: x, y, width and height.

        With `wait`, first wait until it has not changed for that many seconds, as for a page.
        """
        desktop = (await self._session.box()).desktop
        if wait:
            await desktop.wait_until_still(wait, timeout=wait + 60)
        return Image(data=await desktop.screenshot(region), format="png")

    async def click(
        self,
        x: int,
        y: int,
        button: Literal["left", "middle", "right"] = "left",
        count: Annotated[int, Field(ge=1, le=3)] = 1,
        hold: str | None = None,
    ) -> Any:
        """Click at a position in the screenshot. `hold` names keys to keep down, such as ctrl."""
        await (await self._session.box()).desktop.click(x, y, button, count=count, hold=hold)
        return await self._afterwards()

    async def move_mouse(self, x: int, y: int) -> Any:
        """Move the pointer, without a click."""
        await (await self._session.box()).desktop.move(x, y)
        return await self._afterwards()

    async def drag(self, start: Point, end: Point) -> Any:
        """Drag with the left button, from one position [x, y] to another."""
        await (await self._session.box()).desktop.drag(start, end)
        return await self._afterwards()

    async def scroll(
        self,
        x: int,
        y: int,
        direction: Literal["up", "down", "left", "right"] = "down",
        count: int = 3,
    ) -> Any:
        """Turn the mouse wheel by `count` notches at a position."""
        await (await self._session.box()).desktop.scroll(x, y, direction, count)
        return await self._afterwards()

    async def type_text(self, text: str) -> Any:
        """Type text into what has the focus. A line break presses Enter."""
        await (await self._session.box()).desktop.type(text)
        return await self._afterwards()

    async def press_keys(self, keys: list[str]) -> Any:
        """Press each key or combination in turn, as in ["ctrl+a", "delete"]."""
        await (await self._session.box()).desktop.press(*keys)
        return await self._afterwards()

    async def open_url(self, url: str) -> Any:
        """Open a URL in a new tab of the browser."""
        await (await self._session.box()).desktop.open(url)
        return await self._afterwards()

    async def list_windows(self) -> str:
        """List the windows, the topmost first."""
        windows = await (await self._session.box()).desktop.windows()
        return "\n".join(map(repr, windows)) or "No window is open."

    async def focus_window(self, id: int) -> Any:
        """Raise a window, and give it the keyboard."""
        await (await self._session.box()).desktop.focus(id)
        return await self._afterwards()

    async def read_clipboard(self) -> str:
        """Get the clipboard's text."""
        return await (await self._session.box()).desktop.clipboard() or "[It has no text.]"

    async def write_clipboard(self, text: str) -> str:
        """Put text on the clipboard."""
        await (await self._session.box()).desktop.set_clipboard(text)
        return "It is on the clipboard."

    async def view_url(self) -> str:
        """Get a URL for the user, at which they can watch and take over, as for a login."""
        return await (await self._session.box()).desktop.view_url()

    async def _afterwards(self) -> Any:
        await (await self._session.box()).desktop.wait_until_still(timeout=_SETTLING)
        return await self.screenshot()
