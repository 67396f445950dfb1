"""The host's side: tool calls as GraphQL, a browser behind them, and a site for it to visit."""

import json
import os
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.cookies import SimpleCookie
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from graphql import build_schema, graphql_sync
from playwright.sync_api import Route, sync_playwright

SCHEMA = build_schema("""
    type Page { url: String!, title: String!, text: String! }
    type Query { page: Page! }
    type Mutation {
        browse(url: String!): Page!
        click(selector: String!): Page!
        fill(selector: String!, text: String!): Page!
    }
""")
MAX_REQUEST = 1 << 20


class Browser:
    """It reaches just `origin`, and no call gives out a cookie. One thread must do all of it."""

    def __init__(self, profile: Path, origin: str) -> None:
        self._origin = origin
        self._playwright = sync_playwright().start()
        host = urlsplit(origin).hostname
        self._context = self._playwright.chromium.launch_persistent_context(
            profile,
            executable_path=shutil.which("chromium"),
            chromium_sandbox=os.geteuid() != 0,  # Chromium has none for root.
            accept_downloads=False,
            service_workers="block",
            args=[
                "--disable-background-networking",
                "--no-proxy-server",
                f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {host}",
            ],
        )
        self._context.route("**", self._filter)
        self._tab = self._context.pages[0]

    def close(self) -> None:
        self._context.close()
        self._playwright.stop()

    def page(self, _: object = None) -> dict[str, str]:
        tab = self._tab
        return {"url": tab.url, "title": tab.title(), "text": tab.inner_text("body")}

    def browse(self, _: object, url: str) -> dict[str, str]:
        if not self._allows(url):
            raise ValueError(f"the browser goes only to {self._origin}")
        self._tab.goto(url)
        return self.page()

    def click(self, _: object, selector: str) -> dict[str, str]:
        self._tab.click(f"css={selector}")
        return self.page()

    def fill(self, _: object, selector: str, text: str) -> dict[str, str]:
        self._tab.fill(f"css={selector}", text)
        return self.page()

    def _allows(self, url: str) -> bool:
        return f"{url}/".startswith(f"{self._origin}/")

    def _filter(self, route: Route) -> None:
        route.continue_() if self._allows(route.request.url) else route.abort()


class Quiet(BaseHTTPRequestHandler):
    def answer(self, body: str, headers: dict[str, str]) -> None:
        self.send_response(200)
        for pair in headers.items():
            self.send_header(*pair)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *args: object) -> None:
        pass


class Site(Quiet):
    """It counts a browser's visits in a cookie."""

    def do_GET(self) -> None:
        cookie = SimpleCookie(self.headers["cookie"] or "visits=0")
        count = int(cookie["visits"].value) + (self.path == "/")
        lasting = f"visits={count}; Max-Age=31536000; HttpOnly"
        self.answer(f"<p>Visit {count}</p>", {"content-type": "text/html", "set-cookie": lasting})


@contextmanager
def serve(handler: type[Quiet]) -> Iterator[int]:
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextmanager
def tools(profile: Path, origin: str) -> Iterator[int]:
    """Yields the port of the GraphQL service."""

    class Tools(Quiet):
        def do_POST(self) -> None:
            if not 0 < (size := int(self.headers["content-length"] or 0)) <= MAX_REQUEST:
                self.send_error(413, "A call is 1 byte to 1 MiB")
                return
            call = json.loads(self.rfile.read(size))
            arguments = SCHEMA, call["query"], browser, None, call.get("variables")
            result = thread.submit(graphql_sync, *arguments).result()
            self.answer(json.dumps(result.formatted), {"content-type": "application/json"})

    with ThreadPoolExecutor(1) as thread:
        browser = thread.submit(Browser, profile, origin).result()
        try:
            with serve(Tools) as port:
                yield port
        finally:
            thread.submit(browser.close).result()
