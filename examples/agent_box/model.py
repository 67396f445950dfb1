"""A scripted stand-in for a model: no model at all, but a server that speaks /v1/messages.

For each message it asks for one command, which adds the message to notes.txt and shows that file.
"""

import json
import shlex
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import trustme

HOST = "model.example.test"
KEY = "a-key-that-stays-on-the-host"


def script(last: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if last["type"] == "tool_result":
        text, command = f"The notes have {len(last['content'].splitlines())} lines now.", None
    else:
        text, command = "I will note that.", f"echo {shlex.quote(last['text'])} >> notes.txt"
    yield {"type": "content_block_start", "content_block": {"type": "text", "text": ""}}
    for word in f"[scripted stand-in] {text}".split():
        yield {"type": "content_block_delta", "delta": {"type": "text_delta", "text": f"{word} "}}
    yield {"type": "content_block_stop"}
    if command:
        call = {"type": "tool_use", "id": "call", "name": "bash", "input": {}}
        arguments = json.dumps({"command": f"{command}; cat notes.txt"})
        yield {"type": "content_block_start", "content_block": call}
        yield {"type": "content_block_delta", "delta": {"partial_json": arguments}}
        yield {"type": "content_block_stop"}
    yield {"type": "message_stop"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.headers["x-api-key"] != KEY:
            self.send_error(401)
            return
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event in script(request["messages"][-1]["content"][-1]):
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def log_message(self, *args: object) -> None:
        pass


@contextmanager
def serve(folder: Path) -> Iterator[str]:
    """Yields the gateway's rule that leads here."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(HOST).configure_cert(context)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"{HOST}=127.0.0.1:{server.server_port},ca={folder}/ca.pem"
        finally:
            server.shutdown()
