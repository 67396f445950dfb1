"""Helpers that both test suites use."""

import os
import random
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import vsock_rpc
from vsock_rpc.client.transport.address import Address
from vsock_rpc.wire import frames
from vsock_rpc.wire.frames import FrameReader, Kind

KEELVM = os.path.join(os.path.dirname(sys.executable), "keelvm")


def eventually(condition, timeout=60):
    """Wait for something to become true. The timeout only turns a hang into a failure."""
    deadline, delay = time.monotonic() + timeout, 0.002
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never became true"
        time.sleep(delay := min(delay * 2, 0.05))
    return value


def seq(count):
    return b"".join(b"%d\n" % n for n in range(1, count + 1))


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def sh(guest, command, **options):
    return guest.run(command, text=True, check=True, **options).stdout


def keelvm(*args, **options):
    options = {"capture_output": True, "timeout": 240, **options}
    return subprocess.run([KEELVM, *map(str, args)], **options)


def service_status(guest, field):
    """A figure from the service's own /proc status, in bytes."""
    status = guest.files.read_text(f"/proc/{guest.info().pid}/status").split()
    return int(status[status.index(field + ":") + 1]) << 10


@contextmanager
def plain_service(path, *options):
    command = [sys.executable, "-m", "initd", "--listen", f"unix:{path}", *options]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            vsock_rpc.connect(f"unix:{path}").close()
            yield process
        finally:
            process.terminate()


def dial(address):
    """For an https:// address this is only the TCP connection."""
    if server := (parsed := Address.parse(address)).server:
        sock = socket.create_connection((server.host, server.port))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not server.is_tls:
            request = f"GET {parsed.target} HTTP/1.1\r\nHost: a\r\nUpgrade: keelvm-wire\r\n"
            request += f"Connection: Upgrade\r\nAuthorization: Bearer {server.key}\r\n\r\n"
            sock.sendall(request.encode())
            sock.recv(4096)
        return sock
    sock = socket.socket(socket.AF_UNIX)
    try:
        with Address.parse(address).endpoint() as endpoint:
            sock.connect(endpoint)
    except OSError:
        sock.close()
        raise
    return sock


class Raw:
    """A client with no help: one connection, driven frame by frame."""

    def __init__(self, address):
        self.socket = dial(address)
        self.socket.settimeout(60)
        self.reader = FrameReader()
        if address.startswith(("firecracker:", "http:")):
            self.socket.sendall(b"CONNECT 2024\n")
            while self.socket.recv(1) not in (b"\n", b""):
                pass
        self.first = self.receive()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.socket.close()

    def send(self, kind, body):
        body_is_raw = isinstance(body, bytes)
        data = frames.header(kind, len(body)) + body if body_is_raw else frames.encode(kind, body)
        self.socket.sendall(data)

    def receive(self):
        """The next frame, decoded unless it is raw, or None once the connection has closed."""
        while (frame := self.reader.next()) is None:
            try:
                data = self.socket.recv(1 << 16)
            except ConnectionResetError:
                data = b""
            if not data:
                return None
            self.reader.feed(data)
        kind, body = frame
        return kind, body if kind in frames.RAW or not body else frames.decode(body, dict)

    def call(self, **fields):
        self.send(Kind.CALL, fields)
        return self.receive()


def check_owner_grace(address):
    """For a guest with a short grace: it ends an absent owner's job, and not a detached one."""
    with vsock_rpc.connect(address, timeout=300) as starter:
        detached = starter.spawn(["sleep", "3600"], detach=True).id
    with Raw(address) as raw:  # Unlike a real client, it goes without saying so.
        raw.call(method="start", id="orphan", owner="gone", command={"argv": [b"sleep", b"3600"]})
    with vsock_rpc.connect(address) as guest:
        # Under the default grace, this would time out.
        assert guest.attach("orphan").wait(timeout=45).signal == signal.SIGTERM
        # Its client left first, so a grace for that one would be over too.
        assert guest.attach(detached).info().outcome is None
        guest.attach(detached).kill()


class Cutter:
    """A proxy that cuts connections: on demand, or after a random number of bytes.

    `budget(rng)` gives each new connection the bytes that it may carry.
    """

    def __init__(self, upstream, path, budget=None, seed=2024):
        self.upstream = upstream
        self.budget = budget
        self.deaf = False  # While set, the guest's answers are dropped.
        self.cuts = 0
        self._rng = random.Random(seed)
        self._open = set()
        self._dialling = set()  # Clients whose other side is not there yet.
        if upstream.startswith("https:"):  # TLS goes from end to end, and is cut like the rest.
            self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
            port = self._listener.getsockname()[1]
            self.address = f"https://127.0.0.1:{port}{Address.parse(upstream).target}"
        else:
            self._listener = socket.create_server(str(path), family=socket.AF_UNIX, backlog=1024)
            self.address = f"{Address.parse(upstream).scheme}:{path}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut_all()

    def cut_all(self):
        self._cut(list(self._dialling))
        for pair in list(self._open):
            self._cut(pair)

    def _cut(self, pair):
        for sock in pair:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                self._dialling.add(client := self._listener.accept()[0])
                left = [self.budget(self._rng) if self.budget else 1 << 62]
                threading.Thread(target=self._carry, args=(client, left), daemon=True).start()

    def _carry(self, client, left):
        with client, suppress(OSError), dial(self.upstream) as server:
            self._open.add(pair := (client, server))
            self._dialling.remove(client)
            other = threading.Thread(target=self._copy, args=(server, client, left), daemon=True)
            other.start()
            self._copy(client, server, left)
            other.join()
            self._open.remove(pair)

    def _copy(self, source, target, left):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if self.deaf and (target, source) in self._open:
                    continue
                allowed = max(0, left[0])
                left[0] -= len(data)
                target.sendall(data[:allowed])
                if len(data) > allowed:
                    self.cuts += 1
                    break
        self._cut((source, target))


@contextmanager
def fake_guest(path, answer):
    """A server that greets each connection, reads a call, and sends what `answer` yields."""
    hello = frames.encode(Kind.HELLO, {"version": 1, "boot": "b", "capabilities": []})

    def serve(sock):
        with sock, suppress(OSError):
            sock.sendall(hello)
            reader = FrameReader()
            while data := sock.recv(1 << 16):
                reader.feed(data)
                while frame := reader.next():
                    if frame[0] is Kind.CALL:
                        for reply in answer(frames.decode(frame[1], dict)):
                            sock.sendall(reply)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield f"unix:{path}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            os.unlink(path)


def read_until(fd, wanted, timeout=60):
    seen = b""
    while wanted not in seen:
        assert select.select([fd], [], [], timeout)[0], f"no {wanted!r} in {seen!r}"
        seen += os.read(fd, 4096)
    return seen
