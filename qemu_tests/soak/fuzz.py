"""Coverage-guided fuzzing of our parsers. Usage: python -m qemu_tests.soak.fuzz TARGET [FLAGS]"""

import asyncio
import gc
import os
import shutil
import struct
import sys
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import atheris
import trio

with atheris.instrument_imports(include=["vsock_rpc", "initd", "keelvm.vmm.vhost", "keelvm"]):
    import vsock_rpc.client.guest
    from initd.jobs import launch
    from initd.machine import Machine
    from initd.network.egress import resolver
    from initd.rpc import connection as guest_end
    from initd.rpc.activity import Activity
    from initd.rpc.ledger import Ledger
    from initd.rpc.server import Server
    from keelvm.vmm.vhost.memory import DeviceError
    from tests import driver
    from vsock_rpc import internal
    from vsock_rpc.client.transport import dialling
    from vsock_rpc.disk.unpack import Destination, Unpacker
    from vsock_rpc.wire import base, files, frames, jobs


def pieces(data):
    """The first byte says how the rest is cut up on its way."""
    size = 1 + data[0] ** 2 if data else 1
    return [data[at : at + size] for at in range(1, len(data), size)]


def leaves(kind):
    return {leaf for child in kind.__subclasses__() for leaf in leaves(child)} or {kind}


def guest_frames(data):
    """The real framing, decoding and ledger. No call is carried out."""

    class Connection(guest_end.Connection):
        async def wait_readable(self):
            pass

    async def handler(call, connection):
        if isinstance(call, jobs.Start):
            launch.check(call.command)
        while isinstance(call, files.Upload) and guest_end.stream_data(await connection.receive()):
            pass

    def nothing(*args):
        return 0

    waiting = iter(pieces(data))
    sock = SimpleNamespace(setblocking=nothing, setsockopt=nothing)
    sock.recv = lambda size: next(waiting, b"")
    sock.sendmsg = lambda parts: sum(map(check_reply, parts))
    (connection := Connection(sock)).close = nothing
    connection.fileno = nothing

    async def serve():
        handlers = dict.fromkeys(leaves(base.Call), handler)
        server = Server(None, Ledger(), Machine().hello, Activity(), handlers)
        server._between_calls = SimpleNamespace(modify=nothing)
        server._open[0] = connection
        while server._open:
            await server._serve([(0, 0)])

    with mock.patch("signal.alarm"):
        trio.run(serve)


def check_reply(frame):
    assert b"internal error in" not in frame[:60]
    return len(frame)


class Exhausted(Exception):
    pass


async def drain(stream):
    async for _ in stream:
        pass


async def tunnel(guest):
    stream = await guest.open_tunnel(1)
    while await stream.receive():
        pass


async def watch(guest):
    await drain(await guest.files.watch("x"))


CALLS = [
    lambda guest: guest.run("x", text=True, max_output=99),
    lambda guest: drain(guest.logs("x")),
    lambda guest: guest.spawn("x"),
    lambda guest: guest.info(),
    lambda guest: guest.jobs(),
    lambda guest: guest.wait_for_services(),
    lambda guest: guest.files.read("x", length=99),
    lambda guest: guest.files.stat("x"),
    lambda guest: guest.files.xattrs("x"),
    lambda guest: drain(guest.files.list("x")),
    tunnel,
    watch,
]
LOOP = asyncio.new_event_loop()


def host_frames(data):
    """The real client, on a socket that gives `data`."""
    waiting = iter(pieces(data[1:]))

    class Socket:
        closed = False

        def __init__(self, raw):
            self.raw = raw

        async def connect(self, *args):
            pass

        send = connect

        async def receive(self):
            if piece := next(waiting, None):
                return piece
            raise Exhausted

        def close(self):
            self.closed = True
            self.raw.close()

    async def call():
        guest = vsock_rpc.client.guest.AsyncGuest("unix:nowhere")
        try:
            await CALLS[data[0] % len(CALLS) if data else 0](guest)
        except (vsock_rpc.GuestError, OSError, Exhausted) as error:
            str(error)
        finally:
            await internal.disconnect(guest)

    dialling.Socket = Socket
    LOOP.run_until_complete(call())


def folder_stream(data):
    os.makedirs("folder/beside", exist_ok=True)
    to = Destination(b"folder/down", b"x")
    with closing(Unpacker(to, mode_mask=0o777, link_at_top=False, max_size=1 << 20)) as unpacker:
        with suppress(vsock_rpc.GuestError, OSError):
            for piece in pieces(data):
                unpacker.write(piece)
            unpacker.commit()
    assert set(os.listdir("folder")) <= {"beside", "down"}
    assert not os.listdir("folder/beside")
    for folder, names, _ in os.walk("folder"):
        for path in (Path(folder, name) for name in names):
            if not path.is_symlink():
                path.chmod(0o700)
    shutil.rmtree("folder")


def vsock_device(data):
    """A driver that mixes valid packets with scribbles on its rings, and a host at work."""
    source = atheris.FuzzedDataProvider(data)
    number, some = source.ConsumeIntInRange, lambda: source.ConsumeBytes(source.ConsumeUInt(1))
    with closing(driver.Driver()) as guest, suppress(DeviceError):
        streams = [guest.connect() for _ in range(2)]
        while source.remaining_bytes():
            host, port = streams[number(0, 1)]
            action = number(0, 5)
            if action == 0:
                fields = {name: source.ConsumeUInt(4) for name in ("flags", "buffer", "forwarded")}
                guest.send(
                    port,
                    number(0, 8),
                    some(),
                    length=[None, number(0, 999)][number(0, 1)],
                    **fields,
                )
            elif action == 1:
                at, scribble = number(0, 7) * 1024 + number(0, 255), some()[:16]
                guest.ram[at : at + len(scribble)] = scribble
            elif action == 2:
                header = (some() + bytes(driver.HEADER.size))[: driver.HEADER.size]
                guest.ram[driver.TABLES : driver.TABLES + len(header)] = header
                guest.offer(1, (0, (driver.TABLES, number(0, 99), number(0, 3), number(0, 17))))
            elif action == 3:
                with suppress(OSError):
                    host.send(some())
            elif action == 4:
                guest.dial(some())
            else:
                host.close()
            for fd, _ in guest.poll.poll(0):
                guest.switch.on_host_ready(fd)
            guest.switch.process_rings()


def dns_queries(data):
    reply = resolver.answer(data, lambda _: "127.0.0.2", lambda name: name.endswith("a"))
    assert reply is None or len(reply) <= len(data) + 16


def seeds(target):
    """Valid inputs to start from."""
    lines = Path(driver.__file__).with_name("golden_v1.txt").read_text().splitlines()
    golden = [bytes.fromhex(line.split()[1]) for line in lines if not line.startswith("#")]
    content, reply = frames.header(frames.Kind.DATA, 1) + b"x", frames.encode(frames.Kind.REPLY, {})
    if target is guest_frames:
        return [b"\xff" + frame + content + frames.END for frame in golden]
    if target is host_frames:
        hello = b"\xff" + frames.encode(frames.Kind.HELLO, base.Hello(1, "b", []))
        answers = [frame + content + reply for frame in golden if frame[4] != frames.Kind.CALL]
        return [bytes([n]) + hello + answer for n in range(len(CALLS)) for answer in answers]
    if target is folder_stream:
        tree = [(0, b"", "dir"), (1, b"l", "symlink"), (1, b"d", "dir"), (2, b"f", "file")]
        entries = [files.Entry(*item, 0o755, 1, b"../beside") for item in tree]
        entries += [files.Entry(1, b"h", "hardlink", target=b"d/f"), files.Entry(1, b"p", "fifo")]
        parts = [frames.encode(frames.Kind.EVENT, entry) for entry in entries]
        return [b"".join([b"\xff", *parts[:4], content, *parts[4:], frames.END])]
    if target is dns_queries:
        return [struct.pack(">6H3sHH", 1, 0x100, 1, 0, 0, 0, b"\1a", 1, 1)]
    return [struct.pack("64s", b"\5")]


if __name__ == "__main__":
    target = globals()[sys.argv[1]]
    os.mkdir("corpus")
    for index, seed in enumerate(seeds(target)):
        Path(f"corpus/{index}").write_bytes(seed)
    atheris.Setup([sys.argv[0], "corpus", *sys.argv[2:]], atheris.instrument_func(target))
    gc.freeze()  # As the server's own programs do, since it collects after each connection.
    atheris.Fuzz()
