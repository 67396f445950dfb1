"""Never run: test_api.py has mypy check it. In strict mode, an unused `ignore` is an error too."""

from typing import Any, Literal, assert_type

import vsock_rpc as rpc
from keelvm import AsyncSandbox, Sandbox
from vsock_rpc.client.transport.link import Link
from vsock_rpc.wire.files import Stat, Status


def takes_text(piece: str) -> None: ...


def blocking(flag: bool) -> None:
    with Sandbox.start() as box:
        assert_type(box.fork(), list[Sandbox])
        assert_type(box.run("x").stdout, bytes)
        assert_type(box.run("x", text=True, on_stdout=takes_text).stderr, str)
        assert_type(box.run("x", text=flag).stdout, Any)
        assert_type(box.spawn("x", text=True).wait(), rpc.Result[str])
        assert_type(box.attach("x"), rpc.Job[bytes])
        assert_type(next(box.files.list()), rpc.FileInfo)
        assert_type(next(box.logs("x")).stream, Literal["stdout", "stderr"])
        assert_type(box.files.watch("x").poll(1), list[rpc.FileEvent])
        assert_type(box.open_tunnel(80), rpc.Tunnel)
        box.run("x", on_stdout=takes_text)  # type: ignore[arg-type]
        box.run("x", work_dir="/")  # type: ignore[call-overload]
        assert box.run("x").outcome != "timeout"  # type: ignore[comparison-overlap]
        assert box.files.stat("x").type != "folder"  # type: ignore[comparison-overlap]
        assert box.services()[0].state != "up"  # type: ignore[comparison-overlap]


async def awaiting() -> None:
    async with AsyncSandbox.start() as box:
        assert_type((await box.run("x", text=True)).stdout, str)
        assert_type(await box.spawn("x"), rpc.AsyncJob[bytes])
        assert_type(await box.forward(80), rpc.AsyncForward)


def bare_annotations(guest: rpc.Guest) -> list[rpc.Result]:
    job: rpc.Job = guest.spawn("x", text=True)
    return [job.wait(), guest.run("x")]


async def reply_types(link: Link) -> None:
    assert_type(await link.call(Stat(b"x")), Status)
