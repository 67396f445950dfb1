"""`AsyncDesktop`: a sandbox's `desktop`."""

from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Literal, Self, TypeVar

import anyio

from vsock_rpc import AsyncGuest

from ..errors import DesktopError, require_extra
from . import browser, keyboard, keys, rfb, session, windows
from .windows import Window

if TYPE_CHECKING:
    from .viewer import Viewer

T = TypeVar("T")

Button = Literal["left", "middle", "right"]
Direction = Literal["up", "down", "left", "right"]

_BUTTONS = {"left": 1, "middle": 2, "right": 4}
_WHEEL = {"up": 8, "down": 16, "left": 32, "right": 64}
_MAX_REPEATS = 1000
_DRAG_STEPS = 12
_TRIES = 3


class AsyncDesktop:
    """The screen, mouse, keyboard and browser of the image `desktop`, as `box.desktop`.

    Positions are pixels from the top left. An action returns once the X server has it, which may
    be before a program has reacted. If its connection is lost, it raises `ConnectionResetError`
    and is not repeated. A guest with no desktop raises `DesktopError`.
    """

    def __init__(self, guest: AsyncGuest, title: str) -> None:
        self._guest, self._title = guest, title
        self._scale = 1.0
        self._viewers: list[Viewer] = []  # At most one, which scaled copies share.

    def scaled(self, factor: float) -> Self:
        """The same desktop, with its screenshots and all positions multiplied by `factor`."""
        if not 0.05 <= factor <= 4:
            raise ValueError(f"a desktop is scaled by 0.05 to 4, and not by {factor}")
        other = copy(self)
        other._scale *= factor
        return other

    async def size(self) -> tuple[int, int]:
        """Return the screen's width and height."""

        async def measure(screen: rfb.Screen) -> tuple[int, int]:
            return self._shown(screen.whole)

        return await self._look(measure)

    async def screenshot(self, region: tuple[int, int, int, int] | None = None) -> bytes:
        """Return a PNG of the screen with its pointer, or of a `region`: x, y, width and height."""
        _require_extra()
        from . import pictures

        async def take(screen: rfb.Screen) -> bytes:
            if region is None:
                return await pictures.as_png(screen, screen.whole, self._shown(screen.whole))
            x, y, width, height = map(round, region)
            if min(width, height) < 1:
                raise ValueError(f"the region {region} is empty")
            left, top = self._point(screen, x, y)
            right, bottom = self._point(screen, x + width - 1, y + height - 1)
            area = rfb.Area(left, top, right - left + 1, bottom - top + 1)
            return await pictures.as_png(screen, area, (width, height))

        return await self._look(take)

    async def wait_until_still(self, quiet: float = 1.0, *, timeout: float = 60) -> bool:
        """Wait until the screen has not changed for `quiet` seconds, but for a text cursor.

        Returns False if it still changes after `timeout` seconds.
        """
        _require_extra()
        from . import pictures

        with anyio.move_on_after(timeout):
            await self._look(partial(pictures.wait_until_still, quiet=quiet), timeout=None)
            return True
        return False

    async def move(self, x: int, y: int) -> None:
        """Move the pointer."""
        await self._press_buttons(x, y, 0, 1, None)

    async def click(
        self, x: int, y: int, button: Button = "left", *, count: int = 1, hold: str | None = None
    ) -> None:
        """Click `count` times in quick succession. `hold` names keys to keep down, as "ctrl"."""
        await self._press_buttons(x, y, _choose(_BUTTONS, button), count, hold)

    async def scroll(self, x: int, y: int, direction: Direction = "down", count: int = 3) -> None:
        """Turn the wheel by `count` notches, with the pointer at that position."""
        await self._press_buttons(x, y, _choose(_WHEEL, direction), count, None)

    async def drag(self, start: tuple[int, int], end: tuple[int, int]) -> None:
        """Press the left button at `start`, move to `end` in steps, and let go."""
        async with rfb.connect(self._guest) as screen:
            (x, y), (to_x, to_y) = self._point(screen, *start), self._point(screen, *end)
            await session.catch_up(self._guest)
            await screen.send([rfb.pointer(x, y)])
            for step in range(_DRAG_STEPS + 1):
                share = step / _DRAG_STEPS
                place = round(x + (to_x - x) * share), round(y + (to_y - y) * share)
                await screen.send([rfb.pointer(*place, _BUTTONS["left"])])
                await session.catch_up(self._guest, program=step < 2)  # It has to see it begin.
            await screen.send([rfb.pointer(to_x, to_y)])

    async def type(self, text: str) -> None:
        """Type any text into what has the focus. A line break is Enter, and a tab is Tab."""
        await keyboard.type_keysyms(self._guest, keys.for_text(text))

    async def press(self, *combinations: str) -> None:
        """Press each key or combination in turn, as in `press("ctrl+a", "delete")`."""
        await keyboard.press(self._guest, [*map(keys.for_combination, combinations)])

    async def clipboard(self) -> str:
        """Return the clipboard's text, which is empty if it has none."""
        script = "xclip -out -selection clipboard 2> /dev/null; [ $? != 127 ] || exec xclip"
        return await self._run("read the clipboard", ["sh", "-c", script])

    async def set_clipboard(self, text: str) -> None:
        """Put text on the clipboard."""
        await self._run("set the clipboard", ["xclip", "-selection", "clipboard"], text)

    async def windows(self) -> list[Window]:
        """Return the programs' windows, the topmost first."""
        await self.size()  # That starts the desktop.
        return await windows.describe(self._guest, self._scale)

    async def focus(self, window: int) -> None:
        """Raise the window with this id, and give it the keyboard."""
        await self._run("focus the window", ["xdotool", "windowactivate", "--sync", f"{window:d}"])

    async def open(self, url: str) -> None:
        """Open a URL in a new tab of the browser, which starts if it does not run.

        This does not wait for the page to load.
        """
        await browser.open_url(self._guest, url)

    async def view_url(self) -> str:
        """Return a URL on this machine's loopback, at which a person can watch and take over.

        It has a secret in it, and works until the sandbox's object is closed.
        """
        await self.size()
        return await (await self._viewer()).page_url()

    async def devtools_url(self) -> str:
        """Return the browser's address for Playwright's `connect_over_cdp`, as `view_url` does.

        The browser starts if it does not run.
        """
        await browser.devtools_path(self._guest)
        return (await self._viewer()).devtools_url

    async def _close(self) -> None:
        while self._viewers:
            await self._viewers.pop().stop()

    async def _viewer(self) -> "Viewer":
        _require_extra()
        from .viewer import Viewer

        if not self._viewers:
            self._viewers.append(Viewer(self._guest, self._title))
        return self._viewers[0]

    async def _run(self, purpose: str, command: Sequence[str], input: str | None = None) -> str:
        await self.size()
        return await session.run(self._guest, purpose, command, input)

    async def _look(
        self, look: Callable[[rfb.Screen], Awaitable[T]], timeout: float | None = session.TIMEOUT
    ) -> T:
        """For what changes nothing, and so can be tried again."""
        for tries_left in reversed(range(_TRIES)):
            try:
                with anyio.move_on_after(timeout):
                    async with rfb.connect(self._guest) as screen:
                        return await look(screen)
                break
            except ConnectionResetError:
                if not tries_left:
                    raise
        raise DesktopError(f"the desktop has not answered within {timeout} s")

    async def _press_buttons(self, x: int, y: int, mask: int, count: int, hold: str | None) -> None:
        if not 1 <= count <= _MAX_REPEATS:
            raise ValueError(f"the count is 1 to {_MAX_REPEATS}, and not {count}")
        held = keys.for_combination(hold) if hold else []
        async with rfb.connect(self._guest) as screen:
            place = self._point(screen, x, y)
            clicks = [rfb.pointer(*place, mask), rfb.pointer(*place)] * count
            await session.catch_up(self._guest)
            await screen.send([rfb.pointer(*place), *keyboard.down(held), *clicks])
            if held:
                await session.catch_up(self._guest)  # Or the keys would go up before the button.
                await screen.send(keyboard.up(held))

    def _shown(self, area: rfb.Area) -> tuple[int, int]:
        return max(1, round(area.width * self._scale)), max(1, round(area.height * self._scale))

    def _point(self, screen: rfb.Screen, x: float, y: float) -> tuple[int, int]:
        """The real pixel under the middle of a scaled one."""
        width, height = self._shown(screen.whole)
        if not (0 <= x < width and 0 <= y < height):
            raise ValueError(f"({x}, {y}) is outside the screen, which is {width} by {height}")
        across, down = screen.whole.width / width, screen.whole.height / height
        return int((int(x) + 0.5) * across), int((int(y) + 0.5) * down)


def _choose(choices: dict[str, int], name: str) -> int:
    if name not in choices:
        raise ValueError(f"{name!r} is not one of {', '.join(choices)}")
    return choices[name]


def _require_extra() -> None:
    require_extra("the desktop", "desktop", ["h11", "pillow", "wsproto"])
