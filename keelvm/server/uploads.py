"""Receiving a large body into a file."""

import hashlib
import shutil
from functools import partial
from pathlib import Path

from starlette.requests import Request

from vsock_rpc.internal import in_thread

from .admission import SPARE_DISK
from .errors import ApiError

MAX_SIZE = 256 << 30


async def receive(request: Request, path: Path) -> str:
    """Returns its SHA-256. One that cannot fit is refused before it is read."""
    text, digest = request.headers.get("content-length", ""), hashlib.sha256()
    if not text.isdecimal() or "transfer-encoding" in request.headers:
        raise ApiError(411, "An upload needs a Content-Length")
    if int(text) > MAX_SIZE:
        raise ApiError(413, f"An upload may have {MAX_SIZE >> 30} GiB")
    if int(text) > shutil.disk_usage(path.parent).free - SPARE_DISK:
        raise ApiError(507, "The server's disk has no room for this upload")
    with open(path, "wb") as file:  # noqa: ASYNC230

        def write(piece: bytes) -> None:
            digest.update(piece)
            file.write(piece)

        async for piece in request.stream():
            await in_thread(partial(write, piece))
    return digest.hexdigest()
