"""The desktop's windows, as the window manager lists them."""

import re

from msgspec import Struct

from vsock_rpc import AsyncGuest

from . import session

# A title may hold any text but a NUL. A window may close at any point.
_DESCRIBE = r"""
command -v xwininfo > /dev/null && command -v xdotool > /dev/null ||
    { echo "the image lacks xwininfo or xdotool" >&2; exit 127; }
xprop -root _NET_ACTIVE_WINDOW
for id in $(xprop -root _NET_CLIENT_LIST_STACKING | grep -o '0x[0-9a-f]*'); do
    xprop -id $id _NET_WM_WINDOW_TYPE | grep -q '_DOCK\|_DESKTOP' && continue
    facts=$(xwininfo -id $id) && title=$(xdotool getwindowname $id) &&
        printf '\0%s\0%s\0%s' $id "$facts" "$title"
done
true
"""
_FACTS = "Absolute upper-left X", "Absolute upper-left Y", "Width", "Height"


class Window(Struct, frozen=True):
    """A program's window. The position and the size are without its frame."""

    id: int
    title: str
    x: int
    y: int
    width: int
    height: int
    focused: bool


async def describe(guest: AsyncGuest, scale: float) -> list[Window]:
    """The topmost comes first."""
    text = await session.run_script(guest, "list the windows", _DESCRIBE)
    active, *fields = text.split("\0")
    focused = re.findall("0x[0-9a-f]+", active)[:1]
    found = []
    for id, facts, title in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
        numbers = dict(re.findall(r"(?m)^ +([\w -]+): +(-?\d{1,6})$", facts))
        x, y, width, height = (round(int(numbers.get(name, 0)) * scale) for name in _FACTS)
        found.append(Window(int(id, 16), title, x, y, width, height, [id] == focused))
    return found[::-1]
