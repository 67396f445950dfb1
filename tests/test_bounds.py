"""The guest's bounded stores: output logs, and the record of changes."""

import random

import pytest
import trio

from initd.jobs import output
from initd.jobs.output import Log, Pool
from initd.rpc import ledger
from vsock_rpc import Conflict
from vsock_rpc.wire.files import Mkdir
from vsock_rpc.wire.frames import Kind


def fill(log, piece=4096):
    while room := log.room():
        log.append(Kind.DATA, bytes(min(room, piece)))


def test_a_held_log_gives_back_every_byte_in_order():
    rng, log = random.Random(3), Log(Pool(), held=True)
    written, read = [], []
    for _ in range(3000):
        if (room := log.room()) and rng.random() < 0.7:
            kind = rng.choice([Kind.DATA, Kind.STDERR])
            data = rng.randbytes(min(room, rng.choice([1, 50, 9000])))
            log.append(kind, data)
            written.append(bytes([kind]) * len(data) + data)
        elif rng.random() < 0.02:
            offset = sum(len(data) for _, data in read)
            read += log.read(offset, rng.randint(offset, log.end))
            log.acknowledge(sum(len(data) for _, data in read))
    while (offset := sum(len(data) for _, data in read)) < log.end:
        read += log.read(offset, log.end)
    assert log.start > 0
    assert b"".join(data for _, data in read) == b"".join(w[len(w) // 2 :] for w in written)
    kinds = b"".join(bytes([kind]) * len(data) for kind, data in read)
    assert kinds == b"".join(w[: len(w) // 2] for w in written)


def test_all_logs_together_are_bounded_and_each_can_still_move():
    pool = Pool()
    logs = [Log(pool, held=True) for _ in range(200)]
    for log in logs:
        fill(log, 1 << 16)
    assert logs[0].end > output.MAX_LOG * 0.99
    assert output.MIN_LOG * 0.9 < logs[-1].end <= output.MIN_LOG
    assert pool.used <= output.SHARED_MEMORY + len(logs) * output.MIN_LOG
    logs[-1].acknowledge(logs[-1].end)
    assert logs[-1].room()


def test_tiny_writes_cannot_dodge_the_bound():
    log = Log(Pool(), held=False)
    for n in range(50_000):
        log.append(Kind.DATA if n % 2 else Kind.STDERR, b"x")
    assert len(log.read(log.start, log.end)) < 10_000


def test_output_that_was_read_makes_way_before_output_that_was_not():
    pool = Pool()
    old = [Log(pool, held=True) for _ in range(32)]
    for number, log in enumerate(old):
        fill(log, 1 << 16)
        log.retire(was_read=number > 0)
    fill(live := Log(pool, held=True), 1 << 16)
    assert live.end > output.MAX_LOG * 0.99
    assert [log.start == log.end for log in old[:2]] == [False, True]


async def test_a_change_runs_once_even_when_its_copies_overlap(autojump_clock):
    book, runs, replies = ledger.Ledger(), [], []

    async def work():
        runs.append(1)
        await trio.sleep(5)
        return b"done"

    async def send(age):
        replies.append(await book.once(Mkdir(id="a", path=b"/x", age=age), work))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send, 0)
        nursery.start_soon(send, 1)
    assert (runs, replies) == ([1], [b"done"] * 2)
    with pytest.raises(Conflict, match="other arguments"):
        await book.once(Mkdir(id="a", path=b"/y"), work)


async def test_a_retry_from_before_what_is_forgotten_is_refused(autojump_clock):
    book = ledger.Ledger()
    book.record("old", 1)
    await trio.sleep(ledger.KEEP_SECONDS - 1)
    book.record("newer", 1)
    assert book.find("old", 1, ledger.KEEP_SECONDS)
    await trio.sleep(10)
    book.record("newest", 1)
    with pytest.raises(Conflict, match="too old"):
        book.find("old", 1, ledger.KEEP_SECONDS + 9)
    assert book.find("never arrived", 1, 5) is None
