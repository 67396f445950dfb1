"""In the guest: the HTTP routes that `e2b-code-interpreter` calls."""

import asyncio
import json
import os
import uuid
from contextlib import suppress
from typing import Any

from kernels import Context, Json
from tornado.iostream import StreamClosedError
from tornado.web import Application, Finish, RequestHandler

PORT = 49999
HOME = "/home/user"

default = Context(str(uuid.uuid4()), HOME)
contexts = {default.description["id"]: default}


class Handler(RequestHandler):  # type: ignore[misc]
    def refusal(self, status: int, message: str) -> Exception:
        self.set_status(status)
        self.set_header("content-type", "text/plain")
        error: Exception = Finish(message)
        return error

    def call(self) -> Json:
        try:
            given = dict(json.loads(self.request.body or "{}"))
        except (ValueError, TypeError) as error:
            raise self.refusal(400, f"The body is not a JSON object: {error}") from None
        if str(language := given.get("language") or "python").lower() != "python":
            raise self.refusal(400, f"The language {language!r} is not supported by keelvm")
        return given

    def context(self, name: str) -> Context:
        if name not in contexts:
            raise self.refusal(404, f"Context {name} not found")
        return contexts[name]

    def answer(self, value: Any) -> None:
        self.set_header("content-type", "application/json")
        self.write(json.dumps(value))


class Health(Handler):
    def get(self) -> None:
        self.answer("OK")


class Execute(Handler):
    def initialize(self) -> None:
        self.gone = asyncio.Event()

    def on_connection_close(self) -> None:
        self.gone.set()

    async def post(self) -> None:
        call = self.call()
        context = self.context(call["context_id"]) if call.get("context_id") else default
        env = {str(name): str(value) for name, value in (call.get("env_vars") or {}).items()}
        self.set_header("content-type", "application/x-ndjson")
        await self.flush()
        async for output in context.run(str(call.get("code") or ""), env, self.gone):
            if not self.gone.is_set():
                self.write(json.dumps(output) + "\n")
                with suppress(StreamClosedError):
                    await self.flush()


class Contexts(Handler):
    def get(self) -> None:
        self.answer([context.description for context in contexts.values()])

    async def post(self) -> None:
        if not os.path.isdir(cwd := os.path.join(HOME, self.call().get("cwd") or HOME)):
            raise self.refusal(400, f"There is no folder {cwd}")
        await (context := Context(str(uuid.uuid4()), cwd)).restart()
        contexts[context.description["id"]] = context
        self.answer(context.description)


class OneContext(Handler):
    async def post(self, name: str) -> None:
        await self.context(name).restart()

    async def delete(self, name: str) -> None:
        await (context := self.context(name)).stop()
        if context is not default:  # That one starts afresh at its next use.
            del contexts[name]


async def main() -> None:
    await default.restart()
    routes = [("/health", Health), ("/execute", Execute), ("/contexts", Contexts)]
    Application([*routes, ("/contexts/([^/]+)(?:/restart)?", OneContext)]).listen(PORT, "127.0.0.1")
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
