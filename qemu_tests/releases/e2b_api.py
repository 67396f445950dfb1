"""Any version's `keelvm serve`, over plain HTTP: the SDK's commands need a guest with bash."""

import base64
import json
import shlex
import struct
import subprocess
from contextlib import contextmanager

import httpx

_ENVELOPE = struct.Struct(">BI")


@contextmanager
def serving(version, flags):
    command = version.keelvm_command("serve", "--port=0", *flags)
    with subprocess.Popen(command, env=version.env, stdout=subprocess.PIPE, text=True) as server:
        try:
            lines = [shlex.split(server.stdout.readline()) for _ in range(4)]
            assert all(lines), "the server ended before it was ready"
            env = dict(pair.split("=", 1) for _, pair in lines)
            with httpx.Client(base_url=env["E2B_API_URL"], timeout=240, trust_env=False) as client:
                yield Api(client, env["E2B_API_KEY"])
        finally:
            server.terminate()


class Api:
    """A `sandbox` is the answer to a create."""

    def __init__(self, client, key):
        self.client, self.key = client, key

    def call(self, method, path, **body):
        answer = self.client.request(method, path, json=body, headers={"x-api-key": self.key})
        assert answer.is_success, answer.text
        return answer.json() if answer.content else None

    def sh(self, sandbox, script):
        call = json.dumps({"process": {"cmd": "/bin/sh", "args": ["-c", script]}}).encode()
        headers = {
            "e2b-sandbox-id": sandbox["sandboxID"],
            "x-access-token": sandbox["envdAccessToken"],
            "content-type": "application/connect+json",
        }
        content = _ENVELOPE.pack(0, len(call)) + call
        answer = self.client.post("/process.Process/Start", content=content, headers=headers)
        assert answer.is_success, answer.text
        rest, output = answer.content, b""
        while rest:
            end = _ENVELOPE.size + _ENVELOPE.unpack_from(rest)[1]
            message, rest = json.loads(rest[_ENVELOPE.size : end]), rest[end:]
            assert "error" not in message, message
            output += base64.b64decode(message.get("event", {}).get("data", {}).get("stdout", ""))
        return output.decode()
