"""The client's own behaviour: event loops, threads, queues, and guests that go away."""

import asyncio
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import vsock_rpc
from initd.jobs.table import HISTORY
from tests.support import Cutter, Raw, eventually, fake_guest, plain_service, seq, sh
from vsock_rpc.client.tasks import in_thread
from vsock_rpc.client.transport import link
from vsock_rpc.client.transport.address import Address
from vsock_rpc.wire import frames, jobs
from vsock_rpc.wire.frames import Kind

both_loops = pytest.mark.parametrize("backend", ["asyncio", "trio"])


@both_loops
def test_the_async_client_needs_no_enclosing_block(address, work, backend):
    async def pieces():
        yield "b\n"
        yield b"a\n"

    async def main():
        seen = []

        async def on_stdout(data):
            seen.append(data)

        guest = await vsock_rpc.connect_async(address)
        await guest.run(["sort"], input=pieces(), on_stdout=on_stdout)
        await guest.files.write(f"{work}/f", pieces())
        job = await guest.spawn(["cat", f"{work}/f"])
        seen += [line async for line in job.lines()]
        await guest.aclose()
        with pytest.raises(vsock_rpc.GuestError, match="closed"):
            await guest.ping()
        return seen

    assert anyio.run(main, backend=backend) == [b"a\nb\n", "b", "a"]


@both_loops
def test_cancelling_a_run_at_any_moment_kills_its_job(address, backend):
    async def main():
        async with vsock_rpc.connect_async(address) as guest:
            for delay in (0, 0.0005, 0.001, 0.002, 0.004, 0.2):
                with anyio.move_on_after(delay):
                    await guest.run(["sleep", "303"])
                jobs = [job for job in await guest.jobs() if job.command == b"sleep 303"]
                assert [job for job in jobs if job.pids] == []
            assert jobs

    anyio.run(main, backend=backend)


def test_asyncios_own_timeout_kills_the_job(address):
    async def main():
        async with vsock_rpc.connect_async(address) as guest:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(guest.run(["sleep", "304"]), 0.3)
            return (await guest.jobs())[-1]

    job = asyncio.run(main())
    assert (job.command, job.outcome.signal) == (b"sleep 304", signal.SIGTERM)


def test_ctrl_c_kills_the_job_of_a_blocking_run(address, guest):
    script = (
        "import os, sys, vsock_rpc; guest = vsock_rpc.connect(sys.argv[1]);"
        "guest.run('echo $$; sleep 300', on_stdout=lambda data: os.write(1, data))"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, address], **pipes) as process:
        pid = int(process.stdout.readline())
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.stderr.read()
    assert [job.pids for job in guest.jobs() if job.pid == pid] == [[]]


def test_a_callback_runs_in_the_callers_thread_and_its_failure_kills_the_job(guest):
    def on_stdout(data):
        assert threading.current_thread() is threading.main_thread()
        raise KeyError(sh(guest, ["echo", "nested"]))

    with pytest.raises(KeyError, match="nested"):
        guest.run("echo; sleep 305", on_stdout=on_stdout)
    assert [job.pids for job in guest.jobs() if b"sleep 305" in job.command] == [[]]


def test_a_failing_input_kills_the_job_before_it_sees_an_end(guest, work):
    def pieces():
        yield b"half"
        raise BrokenPipeError("of the source")

    with pytest.raises(BrokenPipeError, match="of the source"):
        guest.run("cat && touch finished", input=pieces(), workdir=work)
    assert os.listdir(work) == []


def test_threads_can_share_the_blocking_client(guest):
    with ThreadPoolExecutor(32) as pool:
        outputs = pool.map(lambda n: guest.run(["cat"], input=seq(n)).stdout, range(300))
        assert list(outputs) == [seq(n) for n in range(300)]


def test_calls_that_need_each_other_do_not_deadlock_a_small_pool(address, work, monkeypatch):
    for kind in ("SHORT", "STREAM", "STDIN"):
        monkeypatch.setattr(link, f"{kind}_CONNECTIONS", 2)
    barrier = "touch $0; until [ $(ls | wc -l) = 6 ]; do sleep 0.05; done; cat"
    with vsock_rpc.connect(address) as guest, ThreadPoolExecutor(6) as pool:

        def run(n):
            return guest.run(["sh", "-c", barrier, str(n)], workdir=work, input=seq(200000)).stdout

        assert all(output == seq(200000) for output in pool.map(run, range(6)))


def test_a_full_pool_does_not_send_a_busy_guest_its_calls_again(sockets, monkeypatch):
    monkeypatch.setattr(link, "STREAM_CONNECTIONS", 2)
    monkeypatch.setattr("vsock_rpc.client.transport.pool._EVICT_AFTER", 0.02)
    started = []

    def slowly(call):
        if call["method"] != "start":
            yield frames.encode(Kind.REPLY, {})
            return
        started.append(call["id"])
        time.sleep(0.2 if started.count(call["id"]) == 1 else 0)
        end = jobs.Finished(jobs.Outcome(jobs.EXITED, 0, 0.0))
        yield frames.encode(Kind.EVENT, jobs.Progress(pid=1)) + frames.encode(Kind.REPLY, end)

    with fake_guest(sockets / "s", slowly) as address, vsock_rpc.connect(address) as guest:
        with ThreadPoolExecutor(6) as pool:
            assert [r.exit_code for r in pool.map(guest.run, [["true"]] * 6)] == [0] * 6
    assert len(started) == 6


def test_jobs_past_the_limit_are_refused_until_one_is_read_or_dropped(sockets):
    with plain_service(sockets / "s"), vsock_rpc.connect(f"unix:{sockets}/s") as guest:
        jobs = [guest.spawn(["true"]) for _ in range(1024)]
        with pytest.raises(vsock_rpc.LimitExceeded, match="1024 jobs"):
            guest.spawn(["true"])
        jobs[0].wait()
        first = jobs[0].id
        jobs.append(guest.spawn(["true"]))
        jobs.clear()
        gc.collect()
        assert guest.run(["true"]).exit_code == 0
        assert len(guest.jobs()) <= 258
        with pytest.raises(vsock_rpc.NoSuchJob, match="has run"):
            guest.spawn(["true"], id=first)


async def test_a_start_releases_the_jobs_that_a_slow_ping_is_carrying(address, monkeypatch):
    carried = anyio.Event()

    class SlowPing(link.Exchange):
        def __init__(self, own, call, *rest, **options):
            super().__init__(own, call, *rest, **options)
            self.is_slow = isinstance(call, link.Ping) and call.release

        async def result(self):
            if self.is_slow:
                carried.set()
                await anyio.sleep_forever()
            return await super().result()

    monkeypatch.setattr(link, "Exchange", SlowPing)
    async with vsock_rpc.connect_async(address) as guest:
        waiting = await guest.spawn(["cat"], stdin=True)
        # Its output is more than the guest holds, so it ends only once it has been released.
        dropped = (await guest.spawn(["head", "-c", "64M", "/dev/zero"])).id
        async with anyio.create_task_group() as group:
            group.start_soon(waiting.wait)  # The guest is pinged while a call waits.
            await carried.wait()
            await guest.run(["true"])
            with anyio.fail_after(60):
                while not next(job for job in await guest.jobs() if job.id == dropped).outcome:
                    await anyio.sleep(0.05)
            await waiting.stdin.close()


def test_an_owner_that_stays_away_loses_its_job_and_one_that_returns_does_not(sockets):
    address = f"unix:{sockets}/s"
    with (
        plain_service(sockets / "s", "--owner-grace", "3"),
        Cutter(address, sockets / "c") as cutter,
        vsock_rpc.connect(cutter.address) as present,
    ):
        kept = present.spawn(["sleep", "300"])
        cutter.cut_all()
        with Raw(address) as raw:
            raw.call(method="start", id="left", owner="o", command={"argv": [b"sleep", b"300"]})
        with vsock_rpc.connect(address) as other:
            assert other.attach("left").wait().signal == signal.SIGTERM
            assert other.attach(kept.id).info().outcome is None


def test_a_frozen_guest_is_lost_and_can_be_used_once_it_thaws(sockets):
    with (
        plain_service(sockets / "s") as service,
        vsock_rpc.connect(f"unix:{sockets}/s", patience=1) as guest,
    ):
        job = guest.spawn(["cat"], stdin=True)
        service.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(vsock_rpc.GuestLost, match="not answered"):
                job.wait()
        finally:
            service.send_signal(signal.SIGCONT)
        job.stdin.write("later")
        job.stdin.close()
        assert job.wait().stdout == b"later"


def test_a_job_is_not_looked_for_in_another_boot(sockets):
    with plain_service(sockets / "s"):
        guest = vsock_rpc.connect(f"unix:{sockets}/s")
        job = guest.spawn(["sleep", "300"])
    with guest:
        with pytest.raises(vsock_rpc.GuestLost, match="cannot reach"):
            guest.ping()
        with plain_service(sockets / "s"):
            with pytest.raises(vsock_rpc.GuestRebooted):
                job.wait()
            guest.ping()


def test_connect_waits_for_a_guest_but_not_for_ever(sockets):
    with pytest.raises(vsock_rpc.GuestLost, match="No such file"):
        vsock_rpc.connect(f"unix:{sockets}/s", timeout=0.1)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(vsock_rpc.connect, f"unix:{sockets}/s")
        with plain_service(sockets / "s") as service, waiting.result() as guest:
            job = guest.spawn(["sleep", "300"], detach=True)
            guest.shutdown()
            assert service.wait(60) == 0
            eventually(lambda: not os.path.exists(f"/proc/{job.pid}"))


def test_a_connection_that_is_never_greeted_is_dialled_again(sockets):
    with ThreadPoolExecutor() as pool:
        with socket.create_server(str(sockets / "s"), family=socket.AF_UNIX) as lost:
            waiting = pool.submit(vsock_rpc.connect, f"unix:{sockets}/s")
            silent = lost.accept()[0]
        (sockets / "s").unlink()
        with silent, plain_service(sockets / "s"), waiting.result() as guest:
            guest.ping()


@pytest.mark.parametrize("text", ["", "/a/path", "tcp:host", "unix:", "vsock:x", "vsock:2"])
def test_a_bad_address_is_refused_before_any_socket_is_made(text):
    with pytest.raises(vsock_rpc.InvalidArgument):
        Address.parse(text)


def test_a_vsock_address_means_port_2024():
    with Address.parse("vsock:7").endpoint() as endpoint:
        assert endpoint == (7, 2024)


def test_every_public_name_exists():
    assert all(getattr(vsock_rpc, name) for name in vsock_rpc.__all__)


def test_a_thread_is_waited_for_even_when_asyncio_cancels():
    finished = []

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(in_thread(lambda: finished.append(time.sleep(0.3))), 0.05)
        return len(finished)

    assert asyncio.run(main()) == 1


def test_an_idle_owner_comes_back_after_an_outage(sockets):
    address = f"unix:{sockets}/s"
    with plain_service(sockets / "s", "--owner-grace", "8"):
        with Cutter(address, sockets / "c") as cutter:
            guest = vsock_rpc.connect(cutter.address)
            job = guest.spawn(["sleep", "300"])
        time.sleep(4)
        (sockets / "c").unlink()
        with Cutter(address, sockets / "c") as cutter, guest:
            eventually(lambda: cutter._open)
            assert job.info().outcome is None


def test_a_detached_start_does_not_lose_the_release_of_the_job_before_it(sockets):
    with plain_service(sockets / "s"), vsock_rpc.connect(f"unix:{sockets}/s") as guest:
        for _ in range(HISTORY + 20):
            guest.run(["true"])
            guest.spawn(["true"], detach=True)
        eventually(lambda: sum(not job.detached for job in guest.jobs()) == HISTORY, 10)
