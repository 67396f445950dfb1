"""The guest's end of the wire, met by a client that breaks the rules."""

import random
import socket
import struct
from contextlib import ExitStack, suppress

import pytest

from tests.support import Raw, eventually
from vsock_rpc.wire import frames
from vsock_rpc.wire.frames import Kind


def test_text_that_is_not_utf_8_is_a_typed_error(address):
    with Raw(address) as raw:
        raw.send(Kind.CALL, b"\x82\xa6method\xa3job\xa3job\xa1\xca")
        assert raw.receive()[1]["code"] == "invalid"


def test_the_first_frame_names_version_boot_and_capabilities(address, guest):
    with Raw(address) as raw:
        info = guest.info()
        hello = {"version": 1, "boot": info.boot, "capabilities": info.capabilities}
        assert raw.first == (Kind.HELLO, hello)


def test_unknown_fields_are_ignored_and_an_unknown_method_is_a_typed_error(address):
    with Raw(address) as raw:
        assert raw.call(method="ping", from_the_future=[1]) == (Kind.REPLY, {})
        assert raw.call(method="teleport")[1]["code"] == "unsupported"
        assert raw.call(method="kill", job=7)[1]["code"] == "invalid"
        assert raw.call(method="ping") == (Kind.REPLY, {})


def test_a_short_run_is_one_round_trip(address):
    with Raw(address) as raw:
        command = {"argv": [b"echo", b"hi"]}
        started = raw.call(
            method="start", id=random.randbytes(8).hex(), command=command, follow=True
        )
        assert started[0] is Kind.EVENT
        assert raw.receive() == (Kind.DATA, b"hi\n")
        kind, reply = raw.receive()
        assert (kind, reply["outcome"]["kind"], reply["outcome"]["exit_code"]) == (
            Kind.REPLY,
            "exited",
            0,
        )


@pytest.mark.parametrize(
    "data",
    [
        struct.pack(">IB", frames.MAX_BODY + 2, Kind.CALL),
        struct.pack(">IB", 0, Kind.CALL),
        struct.pack(">IB", 1, 200),
        frames.header(Kind.CALL, 3) + b"\xc1\xc1\xc1",
        frames.encode(Kind.REPLY, {}),
    ],
    ids=["oversized", "empty", "unknown kind", "garbled", "wrong direction"],
)
def test_a_bad_frame_closes_that_connection_only(address, data):
    with Raw(address) as bystander, Raw(address) as raw:
        raw.socket.sendall(data)
        assert raw.receive() is None
        assert bystander.call(method="ping") == (Kind.REPLY, {})


def test_damaged_calls_never_end_the_service(address, guest):
    rng, boot = random.Random(1), guest.info().boot
    # Only calls that change nothing, whatever a flipped byte makes of them.
    calls = [{"method": "job", "job": "x"}, {"method": "output", "job": "x", "offset": 3}]
    for _ in range(200):
        data = bytearray(frames.encode(Kind.CALL, rng.choice(calls)))
        for _ in range(rng.randrange(3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        with Raw(address) as raw, suppress(OSError):
            raw.socket.sendall(data[: rng.randrange(len(data) * 2)])
            raw.socket.shutdown(socket.SHUT_WR)
            while frame := raw.receive():
                assert frame[1]["code"] != "internal"
    assert guest.info().boot == boot


def test_a_connection_past_the_limit_gets_a_typed_refusal(address):
    with ExitStack() as stack:
        raws = []
        while not raws or raws[-1].first[0] is Kind.HELLO:
            raws.append(stack.enter_context(Raw(address)))
        assert 900 < len(raws) <= 1001
        assert raws[-1].first[1]["code"] == "limit"
        assert raws[0].call(method="ping") == (Kind.REPLY, {})

    def greeted():
        with Raw(address) as raw:
            return raw.first and raw.first[0] is Kind.HELLO

    eventually(greeted)
