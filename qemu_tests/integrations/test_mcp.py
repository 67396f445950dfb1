"""`keelvm mcp`, driven by the SDK's own client."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from mcp import Client, StdioServerParameters

from keelvm import AsyncSandbox

pytestmark = pytest.mark.anyio
KEELVM = str(Path(sys.executable).with_name("keelvm"))


def connect(*words):
    return Client(StdioServerParameters(command=KEELVM, args=list(words), env=dict(os.environ)))


async def eventually(condition):
    with anyio.fail_after(120):
        while not await condition():
            await anyio.sleep(0.2)


async def is_all_gone():
    return not (await AsyncSandbox.list() or await AsyncSandbox.list_snapshots())


def caller(client):
    async def call(tool, fails=False, **arguments):
        result = await client.call_tool(tool, arguments)
        assert result.is_error == fails, result
        return getattr(result.content[0], "text", result.content[0])

    return call


async def test_a_session_with_a_rollback(snippet):
    [entry] = json.loads(snippet("MCP"))["mcpServers"].values()
    async with connect(*entry["args"]) as client:
        call = caller(client)
        assert len((await client.list_tools()).tools) == 9
        assert (
            await call("run", command="cd /tmp; export A=1; echo no >&2; false")
            == "no\n[exit code 1]"
        )
        await call("write_file", path="a/b.txt", content="one\r\ntwo\r\none\r\n")
        assert "2 times" in await call("edit_file", True, path="a/b.txt", old="one", new="1")
        await call("edit_file", path="a/b.txt", old="one\ntwo", new="1\n2")
        assert (
            await call("read_file", path="/tmp/a/b.txt", offset=2, limit=1)
            == "2\r\n[lines 2 to 2 of 3]"
        )
        assert "No such file" in await call("read_file", True, path=__file__)
        await call("run", command=r"printf '\x89PNG\r\n\x1a\n' > picture")
        assert (await call("read_file", path="picture")).mime_type == "image/png"

        long = await call("run", command="seq 100000")
        assert (long[:4], long[-20:], len(long) < 17_000) == (
            "1\n2\n",
            "100000\n[exit code 0]",
            True,
        )
        kept = re.search(r"All of it is in (\S+)\]", long)[1]
        assert await call("run", command=f"wc -l < {kept}") == "100000\n[exit code 0]"

        script = "echo $A $PWD; touch up; until [ -e go ]; do sleep 0.2; done; echo went"
        job = re.search(r"job-\w+", await call("start_job", command=script))[0]
        await call("run", command="until [ -e up ]; do sleep 0.2; done")
        assert await call("read_job", job=job) == "1 /tmp\n[still running]"
        await call("checkpoint", name="before")
        assert await call("stop_job", job=job) == "[exit code 143]"
        await call("run", command="rm -rf /tmp/a; cd /; A=2")
        assert "are: before" in await call("roll_back", True, name="other")
        await call("roll_back", name="before")
        assert await call("run", command="echo $A; ls a; touch go") == "1\nb.txt\n[exit code 0]"
        assert await call("read_job", job=job, wait=60) == "went\n[exit code 0]"

        assert "[killed after 1 s]" in await call("run", command="sleep 99", timeout=1)
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: call("run", command="touch /began; sleep 999", timeout=999))
            async with AsyncSandbox.connect((await AsyncSandbox.list())[0].name) as box:
                await eventually(lambda: box.files.exists("/began"))
            group.cancel_scope.cancel()
        assert await call("run", command="pgrep -c sleep") == "0\n[exit code 1]"
    await eventually(is_all_gone)


async def test_the_handshake_does_not_need_a_vm_and_a_failed_boot_is_a_result(tmp_path):
    (tmp_path / "image.sqfs").write_text("no image")
    async with connect("mcp", f"--image={tmp_path}/image.sqfs") as client:
        assert "not a squashfs" in await caller(client)("run", True, command="true")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_the_vm_ends_with_the_server(number):
    async with await anyio.open_process([KEELVM, "mcp"], stdin=subprocess.PIPE) as server:

        async def is_running():
            return [info for info in await AsyncSandbox.list() if info.state == "running"]

        await eventually(is_running)
        server.send_signal(number)
        assert await server.wait() == -number
    await eventually(is_all_gone)


@pytest.mark.timeout(1800)
async def test_the_desktops_tools():
    async with connect("mcp", "--image", "desktop") as client:
        call = caller(client)
        await call("start_job", command="sudo -u user DISPLAY=:0 xfce4-terminal -T Mine")

        async def has_window():
            return "Mine" in await call("list_windows")

        await eventually(has_window)
        assert (await call("screenshot", wait=3)).mime_type == "image/png"
        assert "is no key" in await call("press_keys", True, keys=["hyper+a"])
        await call("type_text", text="echo é > /tmp/typed\n")

        async def has_typed():
            return await call("run", command="cat /tmp/typed") == "é\n[exit code 0]"

        await eventually(has_typed)
