"""The API's routes. All but `health` want the key."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import msgspec
from anyio.abc import TaskGroup
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from keelvm_build import store
from keelvm_build.host import locks
from keelvm_build.host.tools import BuildError
from vsock_rpc import __version__
from vsock_rpc.internal import helper_tasks, in_thread

from ...home import archives, check_name
from ...home.keys import Key
from ...home.snapshots import LeftOut
from ...hosts.base import Host
from ...hosts.remote import protocol
from ...hosts.remote.protocol import Digest, Failure, Leases
from ...hosts.verbs import VERBS
from ...tasks import threaded
from .. import bodies, metrics
from ..connections import TakeOver
from ..errors import ApiError
from ..keyring import Keyring
from ..service import Service
from . import uploads, wire
from .answers import RETRY, Answer, Answers
from .verbs import Verbs

log = logging.getLogger("keelvm")


_SCRATCH = ".scratch-"

Handler = Callable[[Request, Key], Awaitable[object]]


class Api:
    """The routes of our own API. Answers are kept in `folder`, and tasks run in `group`."""

    def __init__(self, service: Service, folder: Path, group: TaskGroup) -> None:
        self._host, self._service, self._folder = service.host, service, folder
        self._answers = Answers(folder / "answers", group)
        locks.drop_unheld(folder, _SCRATCH)
        group.start_soon(self._answers.forget_old)

    def wire(self, keyring: Keyring) -> TakeOver:
        return partial(wire.take_over, keyring, self._service)

    def routes(self, keyring: Keyring) -> list[Route]:
        async def guarded(handler: Handler, request: Request) -> Response:
            try:
                result = await handler(request, keyring.check(request))
            except Exception as error:
                return _response(_refusal(error))
            except asyncio.CancelledError:  # By uvicorn, which would answer 500.
                return _response((RETRY, _encode(Failure("HostLost", "The server is stopping"))))
            return result if isinstance(result, Response) else _response((200, _encode(result)))

        table: list[tuple[str, str, Handler]] = [
            ("GET", "/sandboxes", lambda _, key: Verbs(self._service, key).sandboxes()),
            ("POST", "/sandboxes/{name}/{verb}", self._post),
            ("GET", "/sandboxes/{name}/root", self._export_root),
            ("POST", "/leases", self._renew),
            ("GET", "/snapshots", lambda _, key: Verbs(self._service, key).snapshots()),
            ("GET POST", "/snapshots/import", self._import_snapshot),
            ("DELETE", "/snapshots/{name}", self._remove_snapshot),
            ("GET", "/snapshots/{name}/archive", self._export_snapshot),
            ("GET", "/files/{digest}/exists", self._has_file),
            ("PUT", "/files/{digest}", self._put_file),
            ("GET", "/files/{digest}", self._get_file),
        ]
        return [
            Route(protocol.PREFIX + path, partial(guarded, handler), methods=methods.split())
            for methods, path, handler in table
        ]

    async def _post(self, request: Request, key: Key) -> Response:
        name, verb = request.path_params["name"], request.path_params["verb"]
        body = await bodies.read(request)

        async def work(is_repeat: bool) -> object:
            async def cancel_at_hang_up() -> None:
                await request.receive()  # After the body, there is only that message.
                group.cancel_scope.cancel()

            async with helper_tasks() as group:
                if verb in ("start", "fork"):
                    group.start_soon(cancel_at_hang_up)
                return await Verbs(self._service, key).do(name, verb, body, is_repeat=is_repeat)
            raise ClientDisconnect

        reads = verb == "connect" or (verb in VERBS and VERBS[verb].reads)
        answer = await self._once(request, key, work, keep=not reads)
        # A word that is no verb must not become a label.
        is_verb = answer.status_code < 300 or verb in ("start", "fork", "snapshot", "restore")
        metrics.CALLS.labels(verb if is_verb else "other", answer.status_code).inc()
        return answer

    async def _once(
        self,
        request: Request,
        key: Key,
        work: Callable[[bool], Awaitable[object]],
        *,
        keep: bool = True,
    ) -> Response:
        async def attempt(is_repeat: bool) -> Answer:
            try:
                return 200, _encode(await work(is_repeat))
            except ClientDisconnect:  # Its repeat must start afresh.
                return RETRY, b""
            except Exception as error:
                return _refusal(error)

        call = request.headers.get("idempotency-key") if keep else None
        return _response(await self._answers.once(call, key.name, attempt))

    async def _renew(self, request: Request, key: Key) -> Leases:
        asked = msgspec.json.decode(await bodies.read(request), type=Leases)
        return Leases(await Verbs(self._service, key).renew(asked.names))

    async def _remove_snapshot(self, request: Request, key: Key) -> Response:
        return await self._once(
            request,
            key,
            lambda _: self._host.remove_snapshot(key.stored(request.path_params["name"])),
        )

    async def _export_root(self, request: Request, key: Key) -> Response:
        handle = await Verbs(self._service, key).find(
            request.path_params["name"], request.query_params.get("identity")
        )
        return await self._file_from(handle.export)

    async def _export_snapshot(self, request: Request, key: Key) -> Response:
        name = key.stored(request.path_params["name"])
        without = msgspec.convert(request.query_params.get("without") or None, LeftOut | None)
        return await self._file_from(partial(self._host.export_snapshot, name, without=without))

    async def _import_snapshot(self, request: Request, key: Key) -> Response | None:
        """A GET only says whether a POST is allowed."""
        if not self._service.offer.imports:
            raise ApiError(
                403, "The server takes no snapshots: its operator can pass --allow-import"
            )

        trust = bool(request.query_params.get("trust"))
        if trust and self._service.policy:
            raise ApiError(403, "Only the server's operator can import with --trust, on the server")

        async def work(is_repeat: bool) -> str:
            async with threaded(locks.held_folder(self._folder, _SCRATCH)) as scratch:
                await bodies.save(request, file := scratch / "archive")
                contents = await in_thread(partial(archives.contents_of, file))
                for left_out, digest in contents.left_out.items():
                    if not uploads.has(key, digest):
                        raise ApiError(400, f"The file leaves out {left_out}, which is not here")
                name = check_name(key.stored(request.query_params.get("name") or contents.name))
                await self._host.import_snapshot(file, name, trust=trust)
                uploads.credit(key, contents.digests.values())
                return key.shown(name)

        return await self._once(request, key, work) if request.method == "POST" else None

    async def _has_file(self, request: Request, key: Key) -> bool:
        return uploads.has(key, _digest(request))

    async def _put_file(self, request: Request, key: Key) -> None:
        digest = _digest(request)
        async with threaded(locks.held_folder(self._folder, _SCRATCH)) as scratch:
            if await bodies.save(request, scratch / "file") != digest:
                raise ApiError(400, "The file does not have that digest. Has it just changed?")
            await in_thread(partial(uploads.add, key, scratch / "file", digest))

    async def _get_file(self, request: Request, key: Key) -> Response:
        """For the other nodes of a cluster."""
        if self._service.policy or not (path := store.path(_digest(request))).exists():
            raise ApiError(404, "There is no such file")
        return _File(path, AsyncExitStack())

    async def _file_from(self, write: Callable[[Path], Awaitable[None]]) -> Response:
        async with AsyncExitStack() as stack:
            scratch = await stack.enter_async_context(
                threaded(locks.held_folder(self._folder, _SCRATCH))
            )
            # A write locks the file's folder for a moment, and `scratch` is locked already.
            (path := scratch / "out/file").parent.mkdir()
            await write(path)
            return _File(path, stack.pop_all())


def monitoring(host: Host, keyring: Keyring) -> list[Route]:
    """The routes for health and metrics, which are served with either API."""

    async def health(request: Request) -> Response:
        return _response((200, _encode({"version": __version__})))

    async def page(request: Request) -> Response:
        try:
            if keyring.check(request).name:
                raise ApiError(403, "Only the operator's key gets the metrics")
            return await metrics.page(host)
        except Exception as error:
            return _response(_refusal(error))

    return [Route(f"{protocol.PREFIX}/health", health), Route("/metrics", page)]


class _File(FileResponse):
    chunk_size = 1 << 20

    def __init__(self, path: Path, afterwards: AsyncExitStack) -> None:
        super().__init__(path, media_type="application/octet-stream")
        self._afterwards = afterwards

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._afterwards:
            await super().__call__(scope, receive, send)


def _digest(request: Request) -> str:
    return str(msgspec.convert(request.path_params["digest"], Digest))


def _encode(value: object) -> bytes:
    return msgspec.json.encode(value)


def _response(answer: Answer) -> Response:
    return Response(answer[1], answer[0], media_type="application/json")


def _refusal(error: Exception) -> Answer:
    if isinstance(error, ApiError):
        return error.status, _encode(Failure("SandboxError", error.message))
    if found := protocol.to_failure(error):
        return found[0], _encode(found[1])
    if isinstance(error, ValueError | RecursionError | ClientDisconnect | BuildError):
        return 400, _encode(Failure("SandboxError", str(error)))
    log.error("a request failed", exc_info=error)
    return 500, _encode(Failure("SandboxError", f"internal error: {error!r}"))
