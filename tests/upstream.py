"""An HTTPS server on loopback, with a CA of its own, to stand behind the gateway."""

import asyncio
import hashlib
import socket
import threading
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import trustme
from hypercorn.asyncio import serve
from hypercorn.config import Config
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.staticfiles import StaticFiles

NAMES = ("api.example.test", "other.example.test", "*.wild.test")


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def application(state, files):
    everyone = asyncio.Event()

    async def echo(request):
        digest = hashlib.sha256()
        async for piece in request.stream():
            digest.update(piece)
            state.uploaded += len(piece)
        state.headers = dict(request.headers)
        version = request.scope["http_version"]
        return JSONResponse(
            {"version": version, "body": digest.hexdigest(), "port": request.client.port}
        )

    async def messages(request):
        """Each event waits until the test has seen the one before."""

        async def events():
            state.open += 1
            try:
                for number in range(int(request.query_params["count"])):
                    await until(lambda number=number: state.released >= number)
                    yield f"data: {number}\n\n"
            finally:
                state.open -= 1

        state.headers = dict(request.headers)
        return StreamingResponse(events(), media_type="text/event-stream")

    async def together(request):
        async def wait():
            state.arrived += 1
            yield "waiting\n"
            if state.arrived == int(request.query_params["count"]):
                everyone.set()
            await everyone.wait()
            yield "all here\n"

        return StreamingResponse(wait())

    async def flood(request):
        async def pieces():
            for _ in range(int(request.query_params["mib"]) * 16):
                state.sent += 1 << 16
                yield bytes(1 << 16)
                await asyncio.sleep(0)

        return StreamingResponse(pieces())

    async def blab(request):
        key = request.headers["x-api-key"]
        return Response(f"bad key {key}.", 401, {"x-seen": key})

    async def guarded(request):
        """It wants one of `state.keys`, and says which it has ever been sent."""
        size = len(await request.body())
        state.sent_keys.append(key := request.headers.get("x-api-key"))
        return JSONResponse([size, *state.sent_keys], 200 if key in state.keys else 401)

    async def socket_echo(websocket):
        await websocket.accept()
        state.headers = dict(websocket.headers)
        async for message in websocket.iter_bytes():
            await websocket.send_bytes(message[::-1])

    routes = [
        Route(f"/{f.__name__}", f, methods=["GET", "POST"])
        for f in (echo, together, flood, blab, guarded)
    ]
    routes += [
        Route("/v1/messages", messages, methods=["POST"]),
        WebSocketRoute("/ws", socket_echo),
    ]
    return Starlette(routes=[*routes, Mount("/", StaticFiles(directory=files, html=True))])


@contextmanager
def upstream(folder, protocols=("h2", "http/1.1"), app=None, names=NAMES):
    state = SimpleNamespace(headers={}, released=0, open=0, arrived=0, sent=0, uploaded=0)
    state.keys, state.sent_keys = [], []
    (files := folder / "files").mkdir(parents=True)
    authority, config = trustme.CA(), Config()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert(*names).private_key_and_cert_chain_pem.write_to_path(folder / "key.pem")
    config.certfile = config.keyfile = str(folder / "key.pem")
    config.alpn_protocols, config.errorlog, config.graceful_timeout = list(protocols), None, 0
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    state.port, state.files, state.ca = listener.getsockname()[1], files, folder / "ca.pem"
    state.rule = lambda name=NAMES[0], *only: ",".join(
        [f"{name}=127.0.0.1:{state.port}", *(f"only={one}" for one in only), f"ca={state.ca}"]
    )
    config.bind, config.backlog = [f"fd://{listener.detach()}"], 1024
    stopping = threading.Event()

    async def run():
        asyncio.get_running_loop().set_exception_handler(lambda *_: None)  # Cut connections.
        with suppress(Exception):
            stop = partial(asyncio.to_thread, stopping.wait)
            await serve(app or application(state, files), config, shutdown_trigger=stop)

    (thread := threading.Thread(target=lambda: asyncio.run(run()), daemon=True)).start()
    try:
        yield state
    finally:
        stopping.set()
        thread.join(60)
