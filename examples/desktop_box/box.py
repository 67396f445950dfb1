"""A short-lived desktop, whose agent keeps its memory in git on the host."""

import argparse
import html
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from memory import Memory, MemoryProblem

from keelvm import Sandbox, SandboxError

LIFETIME = 30 * 60
SITE = "http://shop.example"
MEMORY = "/home/user/memory"
REMEMBER = """
mkdir -p orders && note=orders/$(($(ls orders | wc -l) + 1))
printf '# Order\\n\\n%s\\n\\nBack to [[index]].\\n' "$1" > $note.md
echo "- [[$note]]: $1" >> index.md
git add --all && git commit --quiet --message "Remember $note"
"""


class Shop(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        page = "<title>Shop</title><form><input name=item autofocus size=40></form>"
        if items := parse_qs(urlsplit(self.path).query).get("item"):
            page = f"<title>Thank you</title><h1>You have ordered {html.escape(items[0])}</h1>"
        self.send_response(200)
        self.send_header("content-type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(page.encode())

    def log_message(self, *args: object) -> None:
        pass


@contextmanager
def shop() -> Iterator[str]:
    """Yields the rule that leads the guest to it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Shop) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"{SITE}=127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def wait_for_window(box: Sandbox, title: str) -> None:
    while not any(window.title.startswith(title) for window in box.desktop.windows()):
        time.sleep(1)
    box.desktop.wait_until_still(3)


def errand(box: Sandbox, item: str) -> None:
    """A script in the place of a model. It orders the item, and remembers what the page said."""
    desktop = box.desktop
    desktop.open(SITE)
    wait_for_window(box, "Shop")
    desktop.type(f"{item}\n")
    wait_for_window(box, "Thank you")
    desktop.press("ctrl+a", "ctrl+c")
    while not (said := desktop.clipboard()):
        time.sleep(1)
    box.run(["sh", "-ec", REMEMBER, "remember", said], user="user", workdir=MEMORY, check=True)
    show = ["xfce4-terminal", "-T", "Memory", "-x", "sh", "-c", "cat index.md; exec bash"]
    box.spawn(show, detach=True, user="user", workdir=MEMORY)
    wait_for_window(box, "Memory")


def open_memory(place: str) -> Memory:
    s3 = None
    if place.startswith("s3://"):
        import boto3

        s3 = boto3.client("s3")
    return Memory(place, MEMORY, user="user", s3=s3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("item", nargs="?", default="crème brûlée")
    parser.add_argument("--state", type=Path, default="desktop-box", help="Where results go.")
    parser.add_argument("--memory", metavar="PATH|s3://BUCKET/KEY", help="[default: in --state]")
    parser.add_argument("--stay", action="store_true", help="Until Ctrl-C, or its time is up.")
    given = parser.parse_args()
    given.state.mkdir(parents=True, exist_ok=True)
    memory = open_memory(given.memory or str(given.state / "memory.bundle"))
    with ExitStack() as stack:
        rule = stack.enter_context(shop())
        box = stack.enter_context(Sandbox.start(image="desktop", allow=[rule], lifetime=LIFETIME))
        ends = time.monotonic() + LIFETIME - 120  # The last two minutes are for saving the memory.
        print("Watch at", box.desktop.view_url(), flush=True)
        memory.load(box)
        stack.callback(memory.save, box)
        errand(box, given.item)
        (given.state / "screenshot.png").write_bytes(box.desktop.screenshot())
        with suppress(KeyboardInterrupt):
            time.sleep(given.stay * max(0, ends - time.monotonic()))
    print("The memory is saved, and the screenshot is in", given.state)


for number in (signal.SIGTERM, signal.SIGHUP):  # So that the memory is saved then too.
    signal.signal(number, lambda number, _: sys.exit(128 + number))
try:
    main()
except (SandboxError, MemoryProblem) as error:
    sys.exit(str(error))
