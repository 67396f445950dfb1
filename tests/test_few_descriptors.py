"""The vsock device and the client, in processes that may open only a few files."""

import os
import select
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from keelvm.vmm.vhost.device import Request

LIMIT = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

def use_up():
    held = []
    try:
        while True:
            held.append(os.dup(0))
    except OSError:
        return held
"""
# Runs the device in a thread, as a supervisor does, and evaluates each line of its input.
DEVICE = """
import socket, threading
from keelvm.vmm.vhost.device import Device
from tests.driver import Driver

qemu, listener = (socket.socket(fileno=int(fd)) for fd in sys.argv[1:])
device, driver = Device(qemu, listener), Driver()
device._switch._rx, device._switch._tx = driver.rings  # As if QEMU had started them.
threading.Thread(target=device.serve, daemon=True).start()
for line in sys.stdin:
    print(eval(line), flush=True)
"""
CLIENT = """
import anyio, vsock_rpc

async def main():
    async with vsock_rpc.connect_async(sys.argv[1], patience=float(sys.argv[2])) as guest:
        await calls(guest)

anyio.run(main)
"""


class DeviceProcess:
    def __init__(self, path, stack):
        self._path, self._stack = str(path), stack
        self.qemu, theirs = map(stack.enter_context, socket.socketpair())
        self.qemu.settimeout(20)
        with theirs, socket.create_server(self._path, family=socket.AF_UNIX, backlog=999) as ours:
            fds = theirs.fileno(), ours.fileno()
            self.process = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-c", LIMIT + DEVICE, *map(str, fds)],
                    cwd=Path(__file__).parent.parent,
                    pass_fds=fds,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )

    def evaluate(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()

    def dial(self):
        client = self._stack.enter_context(socket.socket(socket.AF_UNIX))
        client.connect(self._path)
        return client

    def answers_qemu(self):
        self.qemu.sendall(struct.pack("<III", Request.GET_FEATURES, 1, 0))
        return len(self.qemu.recv(20, socket.MSG_WAITALL)) == 20


@pytest.fixture
def device(sockets):
    with ExitStack() as stack:
        yield DeviceProcess(sockets / "s", stack)


def was_closed(client):
    client.settimeout(20)
    with suppress(ConnectionResetError):
        return client.recv(1) == b""
    return True


def test_clients_leave_a_reserve_for_the_supervisor_and_qemu(device):
    clients = [device.dial() for _ in range(150)]
    assert was_closed(clients[-1])
    assert device.answers_qemu()
    admitted = sum(not select.select([client], [], [], 0)[0] for client in clients)
    assert admitted > 64

    device.evaluate("(own := socket.socket(socket.AF_UNIX)).connect(listener.getsockname())")
    assert was_closed(device.dial())
    assert device.evaluate("len(device._switch._by_fd)") == str(admitted + 1)

    call = struct.pack("<IIIQ", Request.SET_VRING_CALL, 1, 8, 0)
    socket.send_fds(device.qemu, [call], [event := os.eventfd(0)])
    os.close(event)
    assert device.answers_qemu()
    assert device.evaluate("device._rings[0].call_fd >= 0") == "True"
    assert int(device.evaluate("len(use_up())")) >= 16


def test_with_no_descriptor_left_a_client_waits_and_the_device_does_not_spin(device):
    device.evaluate("len(held := use_up())")
    client = device.dial()
    client.sendall(b"not a CONNECT line\n")
    assert device.answers_qemu()
    assert device.answers_qemu()
    # A device that spins finds the listener ready at every look.
    assert device.evaluate("all(device._poll.poll(0) for _ in range(100))") == "False"
    assert not select.select([client], [], [], 0)[0]
    device.evaluate("[os.close(fd) for fd in held]")
    assert was_closed(client)
    assert device.answers_qemu()


def run_client(address, calls, patience=20):
    command = [sys.executable, "-c", LIMIT + calls + CLIENT, address, str(patience)]
    return subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True)


def test_more_calls_than_descriptors_take_turns(address, work):
    # No job ends before all have started, so the quiet ones must give up their connections.
    calls = f"""
async def calls(guest):
    async def one(number):
        script = f"touch {{number}}; flock -s gate echo {{number}}"
        print((await guest.run(script, workdir={work!r}, text=True)).stdout, end="")

    gate = await guest.spawn("flock gate -c 'echo shut; cat'", workdir={work!r}, stdin=True)
    await anext(aiter(gate.lines()))
    async with anyio.create_task_group() as group:
        for number in range(150):
            group.start_soon(one, number)
        while len([entry async for entry in guest.files.list({work!r})]) <= 150:
            await anyio.sleep(0.1)
        await gate.kill()
"""
    assert sorted(map(int, run_client(address, calls).split())) == list(range(150))


def test_time_spent_behind_the_clients_own_calls_is_no_reason_to_give_up(address):
    calls = """
async def calls(guest):
    async def second():
        await started.wait()
        use_up()
        print((await guest.run("echo second", text=True)).stdout, end="")

    guest._link.forget_connections()  # An idle one would be closed to make room.
    started = anyio.Event()
    async with anyio.create_task_group() as group:
        group.start_soon(second)
        script = "for i in $(seq 30); do echo; sleep 0.1; done"
        await guest.run(script, on_stdout=lambda data: started.set())
"""
    assert run_client(address, calls, patience=1) == "second\n"


def test_a_client_that_finds_no_descriptor_says_what_to_do(address):
    calls = """
async def calls(guest):
    await guest.run("true")
    guest._link.forget_connections()
    held = use_up()
    try:
        await guest.info()
    except OSError as error:
        print(error)
    for fd in held:
        os.close(fd)
    print((await guest.run("echo again", text=True)).stdout, end="")
"""
    error, after = run_client(address, calls, patience=1).splitlines()
    assert "ulimit -n" in error
    assert after == "again"
