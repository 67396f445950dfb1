"""The desktop's Chromium, through its DevTools port."""

import re
from contextlib import suppress
from urllib.parse import quote

import anyio

from vsock_rpc import AsyncGuest

from ..errors import DesktopError
from . import session

PORT = 9222  # The image gives it that flag, however it is started.

_MAX_ANSWER = 8 << 20
_LAUNCH = """
for program in chromium xdotool; do
    command -v $program > /dev/null || { echo "the image lacks $program" >&2; exit 127; }
done
pgrep -x chromium > /dev/null || rm -f ~/.config/chromium/Singleton*  # It names an earlier host.
chromium -- "$2" >> "$XDG_RUNTIME_DIR/log" 2>&1 &
until ss -Htln sport = :$1 | grep -q .; do
    kill -0 $! 2> /dev/null || { tail -n 5 "$XDG_RUNTIME_DIR/log" >&2; exit 1; }
    sleep 0.5
done
# Not by --sync, since a search fails if any window closes meanwhile.
until xdotool search --onlyvisible --class chromium > /dev/null 2>&1; do sleep 0.5; done
"""


async def open_url(guest: AsyncGuest, url: str) -> None:
    """Open a URL in a new tab. The browser is started if it does not run."""
    if not re.match(r"(https?|file|about|data|chrome):", url, re.IGNORECASE):
        raise ValueError(f"{url[:200]!r} is not a URL: begin it with https://, http:// or file://")
    try:
        await _ask(guest, "PUT", f"/json/new?{quote(url, safe='')}")
    except ConnectionRefusedError:
        await _launch(guest, url)


async def devtools_path(guest: AsyncGuest) -> str:
    """The path of the browser's WebSocket, which is new at each start. This starts the browser."""
    try:
        answer = await _ask(guest, "GET", "/json/version")
    except ConnectionRefusedError:
        await _launch(guest, "about:blank")
        answer = await _ask(guest, "GET", "/json/version")
    if not (found := re.search(rb"/devtools/browser/[\w-]{1,100}", answer)):
        raise DesktopError(f"what listens on the guest's port {PORT} is no browser")
    return found[0].decode()


async def _launch(guest: AsyncGuest, url: str) -> None:
    """Returns once it shows a window."""
    await session.start(guest)
    await session.run_script(guest, "start the browser", _LAUNCH, str(PORT), url)


async def _ask(guest: AsyncGuest, method: str, path: str) -> bytes:
    """Up to the end of its JSON. Chromium keeps the connection open."""
    answer = b""
    with suppress(TimeoutError), anyio.fail_after(session.TIMEOUT):
        async with guest.open_tunnel(PORT) as tunnel:
            await tunnel.send(f"{method} {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            while len(answer) < _MAX_ANSWER and (piece := await tunnel.receive()):
                answer += piece
                if not answer.startswith(b"HTTP/1.1 200"[: len(answer)]):
                    break
                if answer.rstrip().endswith(b"}"):
                    return answer
    raise DesktopError(f"the browser has not answered as it should: {answer[:200]!r}")
