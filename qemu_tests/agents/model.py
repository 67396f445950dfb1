"""A scripted model on loopback, which speaks the APIs of Anthropic, OpenAI and Gemini.

Given a task, it has the agent run the next of its `commands`. Given the result, it says `DONE`.
"""

import asyncio
import json
from contextlib import contextmanager
from types import SimpleNamespace

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tests.upstream import upstream

HOSTS = ("api.anthropic.com", "api.openai.com", "generativelanguage.googleapis.com")
KEY = "made-up-7f3kQ9zXw2LmB8vTn5RcY1hD"
DONE = "That should fix it."
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"  # How mini-swe-agent is told to stop.


def events(items):
    lines = (f"event: {item['type']}\n" if "type" in item else "" for item in items)
    body = "".join(
        f"{name}data: {json.dumps(it)}\n\n" for name, it in zip(lines, items, strict=True)
    )
    return Response(body, media_type="text/event-stream")


def anthropic(body, state):
    tool = next((t["name"] for t in body.get("tools", ()) if t["name"].lower() == "bash"), None)
    last = [m for m in body["messages"] if m["role"] == "user"][-1]["content"]
    is_answer = isinstance(last, list) and any(part["type"] == "tool_result" for part in last)
    is_answer = is_answer and not any(state.task in part.get("text", "") for part in last)
    command = tool and (SUBMIT * (SUBMIT in json.dumps(body)) if is_answer else state.next())
    block, change = {"type": "text", "text": DONE}, {"type": "text_delta", "text": DONE}
    if command:
        arguments = {"command": command, "description": "Work"}
        block = {"type": "tool_use", "id": f"toolu_{len(state.seen)}", "name": tool}
        block["input"] = arguments
        change = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
    usage, reason = {"input_tokens": 9, "output_tokens": 9}, "tool_use" if command else "end_turn"
    message = {"id": f"msg_{len(state.seen)}", "type": "message", "role": "assistant"}
    message |= {"model": body["model"], "usage": usage, "stop_sequence": None}
    if not body.get("stream"):
        return JSONResponse(message | {"content": [block], "stop_reason": reason})
    empty = block | ({"input": {}} if command else {"text": ""})
    return events(
        [
            {"type": "message_start", "message": message | {"content": [], "stop_reason": None}},
            {"type": "content_block_start", "index": 0, "content_block": empty},
            {"type": "content_block_delta", "index": 0, "delta": change},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage},
            {"type": "message_stop"},
        ]
    )


def openai(body, state):
    number = len(state.seen)
    item = {"type": "message", "id": f"msg_{number}", "role": "assistant"}
    item["content"] = [{"type": "output_text", "text": DONE, "annotations": []}]
    if not body["input"][-1].get("type", "").endswith("call_output"):
        item = {"type": "function_call", "call_id": f"call_{number}", "name": "exec_command"}
        item["arguments"] = json.dumps({"cmd": state.next(), "yield_time_ms": 30000})
    usage = {"input_tokens": 9, "output_tokens": 9, "total_tokens": 18}
    return events(
        [
            {"type": "response.created", "response": {"id": f"resp_{number}"}},
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": "response.completed", "response": {"id": f"resp_{number}", "usage": usage}},
        ]
    )


def gemini(body, state, *, streams):
    part = {"text": DONE}
    if body.get("generationConfig", {}).get("responseMimeType") == "application/json":
        # It asks a small model which one should do the work.
        part = {"text": json.dumps({"complexity_reasoning": "Easy.", "complexity_score": 1})}
    elif body.get("tools") and "functionResponse" not in body["contents"][-1]["parts"][-1]:
        part = {"functionCall": {"name": "run_shell_command", "args": {"command": state.next()}}}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    answer = {"candidates": [candidate], "usageMetadata": {"totalTokenCount": 18}}
    return events([answer]) if streams else JSONResponse(answer)


@contextmanager
def model(folder, *commands, task="flaky"):
    """`task` is a word of each prompt. It yields the state, whose `rules` lead to it."""
    state = SimpleNamespace(commands=list(commands), task=task, seen=[], keys=set())
    state.next = lambda: state.commands.pop(0) if state.commands else "true"

    state.on_result = lambda: None  # Called while Codex waits for its last answer.

    async def answer(request):
        path, headers = request.url.path, request.headers
        key = headers.get("x-api-key") or headers.get("x-goog-api-key")
        state.keys.add(key := key or headers.get("authorization", "").removeprefix("Bearer "))
        if key != KEY:
            return JSONResponse({"error": {"message": "wrong key"}}, 401)
        if request.method != "POST":
            return Response(status_code=404)
        if path.endswith(("count_tokens", "countTokens")):
            return JSONResponse({"input_tokens": 9, "totalTokens": 9})
        state.seen.append((await request.body()).decode())
        body = json.loads(state.seen[-1])
        if "call_output" in state.seen[-1]:
            await asyncio.to_thread(state.on_result)
        if path.startswith("/v1beta"):
            return gemini(body, state, streams="stream" in path)
        return (anthropic if path == "/v1/messages" else openai)(body, state)

    app = Starlette(routes=[Route("/{path:path}", answer, methods=["GET", "POST"])])
    with upstream(folder / "model", app=app, names=HOSTS) as server:
        # With a path, a rule only adds its address to the agent's own routes.
        state.rules = {host: server.rule(host, "GET:/unused") for host in HOSTS}
        yield state
