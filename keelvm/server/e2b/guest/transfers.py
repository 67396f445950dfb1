"""GET and POST of /files."""

import re
from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from ...errors import ApiError
from ..http import bodies, web
from .files import MAX_METADATA, ROOT, Files

_METADATA = "x-metadata-"
_MAX_KEY = 246
_MAX_FILES = 10_000
_RANGE = re.compile(r"bytes=(\d{1,18})-(\d{0,18})")


async def download(request: Request, files: Files) -> Response:
    path = files.resolve(_path(request.query_params.get("path")))
    # A browser must never render the guest's file as a page from this server.
    headers = {"content-disposition": "attachment", "x-content-type-options": "nosniff"}
    offset, length = 0, None
    if asked := _RANGE.fullmatch(request.headers.get("range", "")):
        size = (await files.guest.stat(path, user=ROOT)).size
        offset, last = int(asked[1]), min(int(asked[2] or size), size - 1)
        if (length := last + 1 - offset) <= 0:
            raise ApiError(416, f"{path} has {size} bytes")
        headers["content-range"] = f"bytes {offset}-{last}/{size}"
    stream = files.guest.stream(path, offset=offset, length=length, user=ROOT)
    first = await anext(stream, b"")  # Read before responding, so an error can set the status.

    async def pieces() -> AsyncIterator[bytes]:
        async with stream:
            yield first
            async for piece in stream:
                yield piece

    return StreamingResponse(pieces(), 206 if asked else 200, headers, "application/octet-stream")


async def upload(request: Request, files: Files) -> Response:
    named = request.query_params.get("path")
    metadata = {
        k[len(_METADATA) :]: v for k, v in request.headers.items() if k.startswith(_METADATA)
    }
    if sum(map(len, [*metadata, *metadata.values()])) > MAX_METADATA or not all(
        0 < len(key) <= _MAX_KEY for key in metadata
    ):
        raise ApiError(400, f"Metadata may have {MAX_METADATA} bytes, and {_MAX_KEY} in a key")
    written: list[web.Json] = []
    async for own_name, content in bodies.files(request):
        if len(written) >= (1 if named else _MAX_FILES):
            raise ApiError(400, f"An upload has up to {_MAX_FILES:,} files, or one with a path")
        written.append(
            await files.write(files.resolve(_path(named or own_name)), content, metadata)
        )
    if not written:
        raise ApiError(400, 'The body has no part named "file"')
    return web.json(written)


def _path(given: str | None) -> str:
    if not given:
        raise ApiError(400, "The request names no path")
    return given
