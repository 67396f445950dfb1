"""Version 1 of the wire, byte for byte. A failure here means that released programs would break."""

import ast
import importlib
from pathlib import Path

import msgspec
import pytest

from vsock_rpc.wire import base, frames, system
from vsock_rpc.wire.frames import FrameReader, Kind

LINES = Path(__file__).with_name("golden_v1.txt").read_text().splitlines()
GOLDEN = [line.split(" ", 2) for line in LINES if not line.startswith("#")]


def message_type(name):
    module, _, attribute = name.partition(".")
    return getattr(importlib.import_module(f"vsock_rpc.wire.{module}"), attribute)


def test_the_numbers_and_the_frame_in_the_docs():
    assert (base.VERSION, base.PORT, frames.MAX_BODY) == (1, 2024, 4194304)
    names = ["HELLO", "CALL", "REPLY", "ERROR", "EVENT", "DATA", "STDERR", "END", "ACK"]
    assert [Kind[name] for name in names] == list(range(1, 10))
    assert frames.encode(Kind.CALL, system.Ping()) == b"\0\0\0\x0e\x02\x81\xa6method\xa4ping"
    assert frames.END == b"\0\0\0\x01\x08"


@pytest.mark.parametrize(("name", "frame", "defaults"), GOLDEN, ids=[row[0] for row in GOLDEN])
def test_a_message_reads_and_writes_as_it_did(name, frame, defaults):
    reader = FrameReader()
    reader.feed(bytes.fromhex(frame))
    kind, body = reader.next()
    assert frames.encode(kind, frames.decode(body, message_type(name))).hex() == frame
    expected = ast.literal_eval(defaults)
    required = {k: v for k, v in msgspec.msgpack.decode(body).items() if k not in expected}
    bare = frames.decode(msgspec.msgpack.encode(required), message_type(name))
    assert {field: getattr(bare, field) for field in expected} == expected


def test_every_method_is_pinned_and_documented():
    def leaves(kind):
        return {leaf for child in kind.__subclasses__() for leaf in leaves(child)} or {kind}

    calls = {message_type(name) for name, *_ in GOLDEN} & leaves(base.Call)
    assert calls == leaves(base.Call)
    manual = Path(__file__).parent.with_name("docs").joinpath("protocol.md").read_text()
    assert all(f"| `{call.__struct_config__.tag}`" in manual for call in calls)
