"""Downloading files whose size and digest are known, by the user's proxy, and resuming."""

import hashlib
import os
import shlex
import shutil
import ssl
import subprocess
import threading
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache as memoized
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Any, NamedTuple, cast
from urllib.parse import unquote, urlsplit

import certifi
import urllib3

from .. import cache
from ..host import locks
from ..host.progress import Progress
from ..host.tools import BuildError
from .sources import without_login

_KEPT = 24 * 3600  # Long enough for a second try, and for the parts that need the same package.
_AT_ONCE = 8
_TRIES = 4
_TIMEOUT = 60
_PAUSE = 0.5


class Missing(BuildError):
    """The server has no such file, or will not say."""


class _Stopped(Exception):
    """Another download has failed."""


class Wanted(NamedTuple):
    url: str
    size: int
    sha256: str


def folder() -> Path:
    (path := cache.folder() / cache.DOWNLOADS).mkdir(parents=True, exist_ok=True)
    return path


def read(url: str, limit: int) -> bytes:
    """A small file, for the caller to check."""
    found = bytearray()

    def attempt() -> None:
        found.clear()
        with _open(url, 0) as (content, _):
            while len(found) < limit and (piece := content.read(1 << 16)):
                found.extend(piece)

    _with_retries(url, attempt)
    return bytes(found)


def fetch(files: Iterable[Wanted], title: str) -> list[Path]:
    """Each is checked. What has come before a failure is kept for the next call.

    The caller holds `cache.downloading` for as long as it reads them.
    """
    wanted, failures = list(files), list[BaseException]()
    for old in folder().iterdir():
        with suppress(OSError):
            if time.time() - old.stat().st_mtime > _KEPT:
                old.unlink()
    progress = Progress(f"downloading {title}", sum(one.size for one in wanted))
    queue = iter(wanted)

    def advance(count: int) -> None:
        if failures:
            raise _Stopped
        progress.advance(count)

    def work() -> None:
        try:
            for one in queue:
                _fetch(one, advance)
        except Exception as error:
            failures.append(error)

    # An executor's threads would keep an interrupted program from exiting until all has come.
    threads = [threading.Thread(target=work, daemon=True) for _ in wanted[:_AT_ONCE]]
    with progress:
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except BaseException as error:
            failures.append(error)
        if failures:
            raise failures[0]
    return [folder() / one.sha256 for one in wanted]


def proxy_for(url: str) -> str | None:
    """The proxy for a URL, from the usual variables or else from apt's configuration."""
    parts = urlsplit(url)
    if proxy := urllib.request.getproxies().get(parts.scheme):
        return None if urllib.request.proxy_bypass(parts.netloc.rpartition("@")[2]) else proxy
    if parts.scheme not in ("http", "https") or urllib.request.proxy_bypass(parts.hostname or ""):
        return None
    return _apts_proxy(parts.scheme, parts.hostname, os.environ.get("APT_CONFIG"))


@memoized
def _apts_proxy(scheme: str, host: str | None, _config: str | None) -> str | None:
    if not (program := shutil.which("apt-config")):
        return None
    keys = [f"Acquire::{s}::Proxy{end}" for s in (scheme, "http") for end in (f"::{host}", "")]
    asked = [word for key in keys for word in ("found", key)]
    said = subprocess.run([program, "shell", *asked], capture_output=True, text=True).stdout
    proxy = next((word.removeprefix("found=") for word in shlex.split(said)), "")
    return proxy if "://" in proxy else None  # Or it is DIRECT.


def _fetch(wanted: Wanted, advance: Callable[[int], None]) -> None:
    path = folder() / wanted.sha256
    with locks.locked(path), open(path, "r+b", buffering=0) as file:
        os.utime(path)

        def attempt() -> None:
            with _open(wanted.url, file.tell()) as (content, is_resumed):
                if not is_resumed:
                    _restart(file, advance)
                while left := wanted.size - file.tell():
                    if not (piece := content.read1(min(left, 256 << 10))):
                        raise ConnectionError("the download was cut short")
                    _write(file, piece)
                    advance(len(piece))

        # A second round only if the first rested on what was there, which a crash may have spoiled.
        for is_fresh in (not file.seek(0, os.SEEK_END), True):
            advance(file.tell())
            if file.tell() < wanted.size:
                _with_retries(wanted.url, attempt, file.tell)
            file.seek(0)
            if hashlib.file_digest(file, "sha256").hexdigest() == wanted.sha256:
                return
            _restart(file, advance)
            if is_fresh:
                break
    raise BuildError(f"{without_login(wanted.url)} is not the file that Debian has signed")


def _restart(file: IO[bytes], advance: Callable[[int], None]) -> None:
    advance(-file.tell())
    file.truncate(file.seek(0))


def _write(file: IO[bytes], piece: bytes) -> None:
    try:
        while piece:
            piece = piece[file.write(piece) :]
    except OSError as error:
        raise BuildError(f"cannot write to {folder()}: {error.strerror}") from None


def _with_retries(url: str, attempt: Callable[[], None], done: Callable[[], int] = int) -> None:
    """A try that has brought something does not count."""
    failures = 0
    while True:
        before = done()
        try:
            return attempt()
        except (OSError, urllib3.exceptions.HTTPError) as error:
            failures = failures + 1 if done() <= before else 0
            if failures == _TRIES:
                by = f" by the proxy {without_login(proxy)}" if (proxy := proxy_for(url)) else ""
                raise BuildError(f"cannot download {without_login(url)}{by}: {error}") from None
        time.sleep(_PAUSE * failures)


@contextmanager
def _open(url: str, offset: int) -> Iterator[tuple[BufferedIOBase, bool]]:
    """The content, and whether it begins at `offset` and not at the start."""
    parts = urlsplit(url)
    if parts.scheme in ("file", "copy"):
        if not os.path.isfile(path := unquote(parts.path)):
            raise Missing(f"there is no file {path}")
        with open(path, "rb") as file:
            yield file, False
        return
    headers = urllib3.make_headers(user_agent="keelvm", basic_auth=_login(url))
    headers |= {"Range": f"bytes={offset}-"} if offset else {}
    only_redirects = urllib3.Retry(None, connect=False, read=False, other=0, redirect=10)
    response = _pool(proxy_for(url)).request(
        "GET", without_login(url), headers=headers, preload_content=False, retries=only_redirects
    )
    try:
        if (status := response.status) not in (200, 206):
            kind = ConnectionError if status >= 500 or status == 429 else Missing
            raise kind(f"the answer for {without_login(url)} is HTTP {status}")
        yield cast(BufferedIOBase, response), status == 206
        if response.length_remaining == 0:
            response.drain_conn()  # This gives its connection back.
    finally:
        response.close()
        response.release_conn()


@memoized
def _pool(proxy: str | None) -> urllib3.PoolManager:
    """Connections are kept, since an image has hundreds of small packages."""
    (tls := ssl.create_default_context()).load_verify_locations(certifi.where())
    options: dict[str, Any] = {"maxsize": _AT_ONCE, "timeout": _TIMEOUT, "ssl_context": tls}
    options["block"] = True  # Two parts may download at once.
    if not proxy:
        return urllib3.PoolManager(**options)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = urllib3.make_headers(proxy_basic_auth=_login(proxy))
    return urllib3.ProxyManager(without_login(proxy), proxy_headers=login, **options)


def _login(url: str) -> str | None:
    return unquote(urlsplit(url).netloc.rpartition("@")[0]) or None
