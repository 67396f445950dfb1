"""The desktop's programs in the guest: starting them, and running one beside them."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import anyio

from vsock_rpc import AsyncGuest, AsyncTunnel, UnknownUser
from vsock_rpc.internal import printable_lines

from ..errors import DesktopError

USER = "user"
FOLDER = "/dev/shm/keelvm-desktop"
ENV = {"DISPLAY": ":0", "XDG_RUNTIME_DIR": FOLDER, "LANG": "C.UTF-8", "NO_AT_BRIDGE": "1"}
TIMEOUT = 300
MEMORY = 2 << 30  # By default, since a browser needs more than other sandboxes get.

_LACKING = 127
_ADVICE = "Start the sandbox with the image `desktop`, or with one that is built on it"


async def start(guest: AsyncGuest) -> None:
    """Return once the desktop is up. One that is up already is left alone."""
    script, helper = (Path(__file__).with_name(n).read_text() for n in ("session.sh", "helper.py"))
    await run_script(guest, "start the desktop", script, FOLDER, helper)


async def set_placeholders(guest: AsyncGuest, placeholders: Mapping[str, str]) -> None:
    """For the desktop's terminals from now on. A desktop that is not up yet has no need of them."""
    text = "".join(f"export {shlex.quote(f'{n}={value}')}\n" for n, value in placeholders.items())
    with suppress(OSError, UnknownUser):
        await guest.files.write(f"{FOLDER}/placeholders", text, parents=False, user=USER)


async def open_vnc(guest: AsyncGuest) -> AsyncTunnel:
    try:
        return await guest.open_tunnel(f"{FOLDER}/vnc")
    except (FileNotFoundError, ConnectionRefusedError):
        await start(guest)
    return await guest.open_tunnel(f"{FOLDER}/vnc")


async def catch_up(guest: AsyncGuest, *, program: bool = False) -> bool:
    """Wait until the window manager, and perhaps the focused program, have had all earlier input.

    Returns False if the program hangs. helper.py has the other end.
    """
    with anyio.move_on_after(TIMEOUT):
        async with guest.open_tunnel(f"{FOLDER}/helper") as tunnel:
            await tunnel.send(b"p" if program else b"w")
            return await tunnel.receive(1) == b"."
    return False


async def run_script(guest: AsyncGuest, purpose: str, script: str, *arguments: str) -> str:
    return await run(guest, purpose, ["sh", "-c", script, f"keelvm: {purpose}", *arguments])


async def run(
    guest: AsyncGuest, purpose: str, command: Sequence[str], input: str | None = None
) -> str:
    """As the desktop's user. Returns its stdout. `purpose` completes "could not ..."."""
    try:
        done = await guest.run(
            command, input=input, user=USER, workdir="~", env=ENV, timeout=TIMEOUT, text=True
        )
    except UnknownUser:
        lack = f"the image lacks the user {USER!r}"
    except FileNotFoundError:
        lack = f"the image lacks {command[0]}"
    else:
        if not done.exit_code:
            return done.stdout
        lack = printable_lines(done.stderr.strip()[-2000:])
        if done.exit_code != _LACKING:
            reason = f"it took over {TIMEOUT} s" if done.outcome == "timed_out" else lack
            raise DesktopError(f"could not {purpose}: {reason}")
    raise DesktopError(f"could not {purpose}: {lack}. {_ADVICE}")
