"""The agent. It runs in the guest, from a read-only disk, with only a placeholder for its key."""

import json
import os
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

HISTORY = Path.home() / "history.json"
AWAKE = Path("/run/keelvm/awake")
TOOL = {
    "name": "bash",
    "description": "Run a shell command in your home folder, which outlives this machine.",
    "input_schema": {"type": "object", "properties": {"command": {"type": "string"}}},
}

Json = dict[str, Any]


def events(messages: list[Json]) -> Iterator[Json]:
    request = {"model": os.environ["MODEL"], "max_tokens": 4096, "stream": True, "tools": [TOOL]}
    words = ["curl", "--http2", "-NsS", "--fail-with-body", "--json", "@-"]
    words += ["-H", f"x-api-key: {os.environ['API_KEY']}", "-H", "anthropic-version: 2023-06-01"]
    url, other = f"https://{os.environ['API_HOST']}/v1/messages", b""
    with subprocess.Popen([*words, url], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as curl:
        assert curl.stdin and curl.stdout  # noqa: PT018
        with curl.stdin:
            curl.stdin.write(json.dumps(request | {"messages": messages}).encode())
        for line in curl.stdout:
            if line.startswith(b"data:"):
                yield json.loads(line[5:])
            else:
                other = line
    if curl.returncode:
        raise RuntimeError(f"the API failed: {other.decode(errors='replace').strip()}")


def ask(messages: list[Json], say: Callable[[str], object]) -> list[Json]:
    """The blocks of the model's answer. Its text is passed on as it comes."""
    blocks: list[Json] = []
    arguments = ""
    for event in events(messages):
        delta = event.get("delta", {})
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        elif "text" in delta:
            blocks[-1]["text"] += delta["text"]
            say(delta["text"])
        elif "partial_json" in delta:
            arguments += delta["partial_json"]
        elif event["type"] == "content_block_stop" and arguments:
            blocks[-1]["input"], arguments = json.loads(arguments), ""
        elif event["type"] == "error":
            raise RuntimeError(f"the API failed: {event['error']}")
    return blocks


def use(call: Json, say: Callable[[str], object]) -> Json:
    say(f"\n$ {(command := call['input'].get('command', ''))}\n")
    with tempfile.TemporaryFile() as log:  # A pipe would be held open by `server &`.
        words = ["timeout", "600", "bash", "-c", command]
        done = subprocess.run(words, cwd=Path.home(), stdout=log, stderr=log)
        log.seek(max(0, log.tell() - 20_000))
        say(output := log.read(20_000).decode(errors="replace"))
    result = {"content": output or "(no output)", "is_error": bool(done.returncode)}
    return {"type": "tool_result", "tool_use_id": call["id"], **result}


def converse(text: str, say: Callable[[str], object]) -> None:
    messages = json.loads(HISTORY.read_text()) if HISTORY.exists() else []
    content: list[Json] = [{"type": "text", "text": text}]
    while content:
        messages.append({"role": "user", "content": content})
        messages.append({"role": "assistant", "content": (blocks := ask(messages, say))})
        content = [use(block, say) for block in blocks if block["type"] == "tool_use"]
    HISTORY.with_suffix(".new").write_text(json.dumps(messages))
    HISTORY.with_suffix(".new").replace(HISTORY)


def stay_awake(done: threading.Event) -> None:
    """A service's own work does not count as use, so it says when it is busy."""
    while not done.wait(1):
        AWAKE.touch()


def serve(client: socket.socket) -> None:
    def say(text: str) -> None:
        with suppress(OSError):  # The work goes on if the client has left.
            client.sendall(text.encode())

    if message := client.makefile(encoding="utf-8").read():  # The check for readiness sends none.
        threading.Thread(target=stay_awake, args=[done := threading.Event()]).start()
        try:
            converse(message, say)
        except RuntimeError as error:
            say(str(error))
        finally:
            done.set()


with socket.create_server(("127.0.0.1", 7000)) as server:
    while True:
        with server.accept()[0] as connection:
            serve(connection)
