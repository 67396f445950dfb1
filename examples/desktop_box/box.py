"""A short-lived Debian with systemd and XFCE. Its memory and its browser stay on the host."""

import argparse
import asyncio
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import services
from memory import Memory, MemoryProblem

from keelvm import Sandbox, SandboxError

HERE = Path(__file__).parent
LIFETIME = 30 * 60
SYSTEM = "systemd-sysv,dbus"
DESKTOP = """
    tigervnc-standalone-server xinit xfce4-session xfwm4 xfdesktop4 xfce4-panel xfce4-settings
    xfce4-terminal dbus-x11 x11-utils fonts-dejavu-core adwaita-icon-theme librsvg2-common
"""
WAIT_FOR = 'until xwininfo -root -tree 2> /dev/null | grep -q "$0"; do sleep 2; done'


def build(what: str, output: Path, *words: str | Path) -> Path:
    subprocess.run(["keelvm", "build", what, *words, "-o", output], check=True)
    return output


def image(state: Path, *, desktop: bool) -> Path:
    path = state / ("desktop.sqfs" if desktop else "system.sqfs")
    more = ("-p", DESKTOP, "--setup", HERE / "desktop.sh") if desktop else ()
    return path if path.exists() else build("image", path, "-p", SYSTEM, *more)


def open_memory(place: str) -> Memory:
    s3 = None
    if place.startswith("s3://"):
        import boto3

        s3 = boto3.client("s3")
    return Memory(place, "/home/user/memory", user="user", s3=s3)


def show_notes(box: Sandbox) -> None:
    options = {"user": "user", "env": {"DISPLAY": ":1", "NO_AT_BRIDGE": "1"}}
    box.run(["sh", "-c", WAIT_FOR, "xfdesktop"], timeout=600, check=True, **options)
    script = "cd memory; git --no-pager log --oneline; echo; cat index.md; exec bash"
    terminal = ["xfce4-terminal", "--disable-server", "-T", "Memory", "-x", "bash", "-c", script]
    box.spawn(terminal, detach=True, **options)
    box.run(["sh", "-c", WAIT_FOR, '"Memory"'], timeout=600, check=True, **options)


async def screenshot(port: int, path: Path) -> None:
    """Once the picture has stopped changing."""
    import asyncvnc
    from PIL import Image

    before = None
    for _ in range(12):
        await asyncio.sleep(10)
        async with asyncvnc.connect("127.0.0.1", port) as client:
            pixels = await client.screenshot()
        if before is not None and (pixels != before).mean() < 0.002:
            break
        before = pixels
    Image.fromarray(pixels).convert("RGB").save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--state", type=Path, default="desktop-box", help="Images and the profile.")
    parser.add_argument("--memory", metavar="PATH|s3://BUCKET/KEY", help="[default: in --state]")
    parser.add_argument("--kernel", default="debian")
    parser.add_argument("--no-desktop", action="store_true")
    parser.add_argument("--stay", action="store_true", help="Until Ctrl-C, or its time is up.")
    given = parser.parse_args()
    (state := given.state.absolute()).mkdir(parents=True, exist_ok=True)
    memory = open_memory(given.memory or str(state / "memory.bundle"))
    options = {"image": image(state, desktop=not given.no_desktop), "kernel": given.kernel}
    options["harnesses"] = [build("harness", state / "tools.sqfs", HERE / "harness")]

    def say(text: str) -> None:
        # Some of it is the guest's, which must not steer the terminal.
        text = "".join(c for c in text if c.isprintable() or c in "\n\t")
        print(f"[{time.monotonic() - began:.0f} s] {text}", flush=True)

    with ExitStack() as stack:
        site = f"http://127.0.0.1:{stack.enter_context(services.serve(services.Site))}"
        tools = stack.enter_context(services.tools(state / "profile", site))
        began = time.monotonic()
        box = Sandbox.start(guest_init="systemd", cpus=2, memory="2G", lifetime=LIFETIME, **options)
        stack.enter_context(box)
        say("systemd is up")
        memory.load(box)
        stack.callback(memory.save, box)
        box.reverse(("127.0.0.1", tools), 4000)
        notes = box.run(["errand", site], user="user", text=True, check=True).stdout
        memory.save(box)
        say(f"the errand is done, and the memory's index reads:\n{notes}")
        if not given.no_desktop:
            vnc = box.forward(5901)
            show_notes(box)
            say(f"the desktop is at vnc://127.0.0.1:{vnc.port}")
            asyncio.run(screenshot(vnc.port, state / "screenshot.png"))
            say(f"saved {state / 'screenshot.png'}")
        with suppress(KeyboardInterrupt):  # The last two minutes are for saving the memory.
            time.sleep(given.stay * max(0, began + LIFETIME - 120 - time.monotonic()))
    say("the memory is saved")


for number in (signal.SIGTERM, signal.SIGHUP):  # So that the memory is saved then too.
    signal.signal(number, lambda number, _: sys.exit(128 + number))
try:
    main()
except (SandboxError, MemoryProblem) as error:
    sys.exit(str(error))
