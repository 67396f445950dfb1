"""The vhost-user device's rings and streams, with the test as the guest's driver."""

import random
from contextlib import suppress

import pytest

from keelvm.vmm.vhost.memory import DeviceError
from keelvm.vmm.vhost.streams import BUFFER, Op
from tests.driver import SIZE, TABLES, Driver
from tests.support import noise


@pytest.fixture(params=[False, True], ids=["mapped", "traced"])
def driver(request):
    driver = Driver(request.param)
    yield driver
    driver.close()


def payload(packets):
    return b"".join(data for *_, data in packets)


@pytest.mark.parametrize("start", [0, (1 << 32) - 70_000], ids=["from zero", "across 2**32"])
def test_credit_is_honoured_both_ways(driver, start):
    host, port = driver.connect()
    stream = driver.switch._by_port[port]
    stream._sent = stream.forwarded = stream._reported = start
    driver.send(port, Op.CREDIT_UPDATE, forwarded=start)
    host.sendall(data := noise(150_000))
    got = b""
    while len(got) < len(data):
        piece = payload(driver.receive())
        assert len(piece) == min(1 << 16, len(data) - len(got))
        got += piece
        driver.send(port, Op.CREDIT_UPDATE, forwarded=(start + len(got)) % (1 << 32))
    assert got == data

    for _ in range(2):
        driver.send(port, Op.DATA, bytes(50_000), forwarded=(start + len(got)) % (1 << 32))
    assert driver.receive()[-1][1:3] == (Op.CREDIT_UPDATE, (start + 100_000) % (1 << 32))


def test_a_stalled_stream_blocks_no_other_and_one_past_its_credit_is_reset(driver):
    (_, stalled), (host, port) = driver.connect(), driver.connect()
    sent = forwarded = 0
    while sent - forwarded < BUFFER:
        size = min(1 << 16, BUFFER - sent + forwarded)
        driver.send(stalled, Op.DATA, bytes(size))
        driver.send(stalled, Op.CREDIT_REQUEST)
        sent, forwarded = sent + size, driver.receive()[-1][2]
    driver.send(port, Op.DATA, b"through")
    assert host.recv(99) == b"through"
    driver.send(stalled, Op.DATA, b"x")
    assert [packet[:2] for packet in driver.receive()] == [(stalled, Op.RESET)]


def test_what_each_side_sent_before_closing_arrives(driver):
    host, port = driver.connect()
    driver.send(port, Op.DATA, b"last words")
    driver.send(port, Op.SHUTDOWN, flags=3)
    assert [op for _, op, _, _ in driver.receive()] == [Op.RESET]
    assert [host.recv(99), host.recv(99)] == [b"last words", b""]

    host, port = driver.connect()
    host.sendall(b"bye")
    host.close()
    assert [packet[1::2] for packet in driver.receive()] == [(Op.DATA, b"bye"), (Op.SHUTDOWN, b"")]
    assert not driver.switch._by_fd


@pytest.mark.parametrize("line", [b"HELLO\n", b"CONNECT x\n", b"C" * 40])
def test_a_bad_line_closes_the_connection(driver, line):
    host = driver.dial(line)
    assert driver.receive() == []
    with suppress(ConnectionResetError):
        assert host.recv(9) == b""
    assert not driver.switch._by_fd


def test_a_guest_cannot_dial_out(driver):
    driver.send(22, Op.REQUEST)
    assert driver.receive() == [(22, Op.RESET, 0, b"")]


@pytest.mark.parametrize(
    "descriptors",
    [
        [(0, (1 << 40, 44, 0, 0))],
        [(0, (TABLES, 0xFFFFFFFF, 0, 0))],
        [(0, (TABLES, 44, 1, 0))],
        [(0, (TABLES, 44, 1, SIZE))],
        [(0, (TABLES, 44, 4, 0))],
        [(0, (TABLES, 10, 0, 0))],
    ],
    ids=["outside", "too long", "loop", "past the table", "indirect", "no header"],
)
def test_a_broken_ring_is_a_typed_error(driver, descriptors):
    driver.offer(1, *descriptors)
    with pytest.raises(DeviceError):
        driver.switch.process_rings()


def test_random_packets_raise_nothing_but_that_error(driver):
    rng, refused = random.Random(5), 0
    for _ in range(200):
        _, port = driver.connect()
        for _ in range(6):
            numbers = {
                name: rng.choice([0, 3, rng.getrandbits(32)])
                for name in ("flags", "buffer", "forwarded")
            }
            driver.send(port, rng.randrange(9), rng.randbytes(rng.randrange(9)), **numbers)
            refused += any(op == Op.RESET for _, op, _, _ in driver.receive())
    assert refused
    with pytest.raises(DeviceError, match="longer"):
        driver.send(driver.connect()[1], Op.DATA, b"x", length=1 << 31)
