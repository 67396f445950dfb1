"""Pulling an image that a stranger has named: with no credentials, from public addresses only.

skopeo cannot be held to that. It follows a registry's redirects, and asks for a token wherever the
registry says, and so a registry can lead it to any address of the host's own networks.
"""

import hashlib
import http.client
import re
import socket
import urllib.request
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urljoin, urlsplit

import msgspec
from msgspec import Struct

from ..host.addresses import is_public
from ..host.tools import BuildError
from .manifests import MAX_SIZE, Blob, Manifest
from .references import full_name

_KINDS = "oci.image.index.v1 oci.image.manifest.v1 docker.distribution.manifest.list.v2"
_ACCEPT = ", ".join(
    f"application/vnd.{kind}+json" for kind in (*_KINDS.split(), "docker.distribution.manifest.v2")
)
_MAX_REDIRECTS = 10
_TIMEOUT = 30


class _Token(Struct):
    token: str = ""
    access_token: str = ""


class Repository:
    def __init__(self, name: str) -> None:
        self._registry, _, self._path = full_name(name).partition("/")
        host = "registry-1.docker.io" if self._registry == "docker.io" else self._registry
        self._url = f"https://{host}/v2/{self._path}"
        self._token = ""
        self._opener = urllib.request.OpenerDirector()  # It follows no redirect by itself.
        for handler in (urllib.request.ProxyHandler(), _PublicOnly()):
            self._opener.add_handler(handler)

    def manifest(self, version: str) -> bytes:
        with self._get(f"manifests/{version}") as answer:
            return answer.read(MAX_SIZE)

    def download(self, digest: str, manifest: Manifest, known: Collection[str], into: Path) -> Path:
        for blob in (manifest.config, *manifest.layers):
            if blob.file_name not in known and not (into / blob.file_name).exists():
                self._download(blob, into / blob.file_name)
        return into

    def _download(self, blob: Blob, path: Path) -> None:
        digest = hashlib.sha256()
        with open(path, "wb") as file, self._get(f"blobs/{blob.digest}") as answer:
            while file.tell() <= blob.size and (piece := answer.read(1 << 20)):
                digest.update(piece)
                file.write(piece)
        if digest.hexdigest() != blob.file_name:
            raise BuildError(f"a layer does not fit its digest, {blob.digest}")

    @contextmanager
    def _get(self, path: str) -> Iterator[http.client.HTTPResponse]:
        try:
            answer = self._follow(f"{self._url}/{path}", self._token)
            if answer.status == 401:
                with answer:
                    self._token = self._new_token(answer.headers.get("www-authenticate", ""))
                answer = self._follow(f"{self._url}/{path}", self._token)
            with answer:
                if answer.status != 200:
                    raise OSError(f"the registry answers with status {answer.status}")
                yield answer
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise BuildError(
                f"{self._registry}/{self._path} cannot be pulled as a public image: {error}. "
                "To use your credentials, mirrors and private addresses for it, pass "
                f"--registry {self._registry}"
            ) from None

    def _new_token(self, challenge: str) -> str:
        fields = dict(re.findall(r'(\w{1,20})="([^"]*)"', challenge))
        if not challenge.lower().startswith("bearer ") or "realm" not in fields:
            return ""
        query = {"service": fields.get("service", ""), "scope": f"repository:{self._path}:pull"}
        with self._follow(f"{fields['realm']}?{urlencode(query)}", "") as answer:
            data = answer.read(MAX_SIZE) if answer.status == 200 else b"{}"
        given = msgspec.json.decode(data, type=_Token)
        return given.token or given.access_token

    def _follow(self, url: str, token: str) -> http.client.HTTPResponse:
        for _ in range(_MAX_REDIRECTS):
            if urlsplit(url).scheme != "https":
                raise ValueError("it leads to a URL that is not https")
            headers = {"Accept": _ACCEPT, **({"Authorization": f"Bearer {token}"} if token else {})}
            request = urllib.request.Request(url, None, headers)
            answer: http.client.HTTPResponse = self._opener.open(request, timeout=_TIMEOUT)
            if answer.status not in (301, 302, 303, 307, 308):
                return answer
            with answer:
                url, before = urljoin(url, answer.headers.get("location", "")), urlsplit(url)
            token = token if urlsplit(url).netloc == before.netloc else ""
        raise ValueError("it redirects without end")


class _PublicOnly(urllib.request.HTTPSHandler):
    def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        url = urlsplit(request.full_url)
        found = socket.getaddrinfo(url.hostname, url.port or 443, type=socket.SOCK_STREAM)
        addresses = [str(entry[4][0]) for entry in found]
        if not all(map(is_public, addresses)):
            raise OSError(f"{url.hostname!r:.100} has a private address")

        def dial(target: tuple[str, int], timeout: float, _: object) -> socket.socket:
            """Only what was checked, since a second look-up could give another answer."""
            *others, last = addresses if target[0].lower() == url.hostname else [target[0]]
            for address in others:
                try:
                    return socket.create_connection((address, target[1]), timeout)
                except OSError:
                    continue
            return socket.create_connection((last, target[1]), timeout)

        def connection(host: str, **options: Any) -> http.client.HTTPSConnection:
            made = http.client.HTTPSConnection(host, **options)  # `host` may be a proxy.
            made._create_connection = dial  # type: ignore[attr-defined]
            return made

        return self.do_open(connection, request)
