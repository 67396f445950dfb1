"""Requests and responses: JSON, and the Connect protocol's calls and streams."""

import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import anyio
import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from vsock_rpc.internal import helper_tasks

from ....home.keys import Key
from ... import bodies
from ...errors import ApiError
from ...keyring import Keyring
from .errors import code_of, translate, unsupported

T = TypeVar("T")
Json = dict[str, Any]
Endpoint = Callable[[Request], Awaitable[Response]]
Handler = Callable[[Request, T], Awaitable[Response]]

STREAMING = "application/connect+json"
_ENVELOPE = struct.Struct(">BI")
_END_OF_STREAM = 2


class Message(msgspec.Struct, rename="camel"):
    pass


def json(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def guarded(endpoint: Endpoint, *, is_rpc: bool = False) -> Endpoint:
    """Wrap an endpoint so that its exceptions become E2B's error responses."""

    async def answer(request: Request) -> Response:
        try:
            return await endpoint(request)
        except Exception as error:
            return refusal(error, is_rpc=is_rpc)

    return answer


def with_key(
    keyring: Keyring, state: T, table: Iterable[tuple[str, str, Handler[T]]]
) -> list[Route]:
    """Routes that want the API key, from their methods, paths and handlers, in each version."""

    async def call(handler: Handler[T], request: Request) -> Response:
        request.state.key = keyring.check(request)
        return await handler(request, state)

    return [
        Route(version + path, guarded(partial(call, handler)), methods=methods.split())
        for methods, path, handler in table
        for version in ("/v3", "/v2", "")
    ]


def key_of(request: Request) -> Key:
    """The caller's key, in a handler that is behind `with_key`."""
    key: Key = request.state.key
    return key


def refusal(error: Exception, *, is_rpc: bool = False) -> Response:
    failure = translate(error)
    code = code_of(failure) if is_rpc else failure.status
    return json({"code": code, "message": failure.message, **failure.fields}, failure.status)


async def body(request: Request, kind: type[T]) -> T:
    return msgspec.json.decode(await bodies.read(request), type=kind)


async def messages(request: Request, kind: type[T]) -> AsyncIterator[T]:
    data = bytearray()
    async for piece in request.stream():
        data += piece
        while len(data) >= _ENVELOPE.size:
            flags, size = _ENVELOPE.unpack_from(data)
            bodies.check_size(size)
            if flags:
                raise unsupported("Compression")
            if len(data) < (end := _ENVELOPE.size + size):
                break
            yield msgspec.json.decode(data[_ENVELOPE.size : end], type=kind)
            del data[:end]
    if data:
        raise ApiError(400, "The request ends inside a message")


async def only_message(request: Request, kind: type[T]) -> T:
    found: list[T] = []
    async for message in messages(request, kind):
        if found:
            raise ApiError(400, "This call takes one message")
        found.append(message)
    if not found:
        raise ApiError(400, "The request has no message")
    return found[0]


def number(text: str | None, title: str, default: int) -> int:
    if text is None:
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise ApiError(400, f"{title} must be a whole number, not {text[:40]!r}")
    return int(text)


def deadline(request: Request) -> float | None:
    return number(request.headers.get("connect-timeout-ms"), "The timeout", 0) / 1000 or None


class Stream(Response):
    """A streaming response. `work` sends the messages, and is cancelled if the client leaves."""

    def __init__(
        self,
        request: Request,
        work: Callable[["Stream"], Awaitable[None]],
        keepalive: Json | None = None,
    ) -> None:
        interval = number(request.headers.get("keepalive-ping-interval"), "The interval", 90)
        self._interval, self._work, self._keepalive = max(1, interval), work, keepalive
        self._begun = False
        self._state = request.state

    async def send(self, message: Json, flags: int = 0) -> None:
        data = msgspec.json.encode(message)
        part = {"body": _ENVELOPE.pack(flags, len(data)) + data, "more_body": not flags}
        await self._send({"type": "http.response.body", **part})
        self._begun = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            group.cancel_scope.cancel()

        self._send, last = send, {}
        headers = [(b"content-type", STREAMING.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async with helper_tasks() as group:
                group.start_soon(cancel_on_disconnect)
                group.start_soon(self._keep_alive)
                await self._work(self)
        except Exception as error:
            failure = translate(error)
            if self._state.is_killed():  # In the words of E2B's proxy.
                ending = "ended before the stream completed"
                failure = ApiError(502, f"the connection to sandbox {self._state.sandbox} {ending}")
            last = {"error": {"code": code_of(failure), "message": failure.message}}
        with suppress(OSError):
            await self.send(last, _END_OF_STREAM)

    async def _keep_alive(self) -> None:
        while self._keepalive:
            await anyio.sleep(self._interval)
            if self._begun:
                await self.send(self._keepalive)
