"""A VMM driver with no VM. Its guest is a few threads that answer the calls of a lifecycle.

The guest's files under /run are in its memory, and the rest are on its disk. /run/waiting names
the calls that wait in it. Like a real guest, it is corrupted by memory that is older than its disk.
It then says so and ends.
"""

import errno
import json
import os
import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import anyio

from keelvm.vmm import layers
from keelvm.vmm.machine import MEMORY, SOCKET, STATE, Vmm, VmmRefused
from keelvm_build.programs import tied_to_parent
from tests.fakes import steps
from vsock_rpc.wire import frames
from vsock_rpc.wire.errors import os_error, to_failure
from vsock_rpc.wire.frames import FrameReader, Kind

CORRUPT = "the memory does not fit the disk"
ROOM = 1024
OFFSETS = {
    "raw": 0,
    "qcow2": 32 << 10,
}  # Where an ext4, and a layer's header, leave that much unused.


class FakeVmm(Vmm):
    def __init__(self, machine, keep_open, saved, folders):
        steps.report("vmm.spawn")
        for name in machine.read_only_files:
            os.stat(name)
        self.process = subprocess.Popen(
            tied_to_parent(["cat"]), bufsize=0, stdin=-1, stdout=-1, pass_fds=keep_open
        )
        self._saved = saved
        self._guest = Guest(self.process.stdin)

    async def start(self):
        await _step("start")
        if self._saved:
            self._guest.memory = json.loads((self._saved / MEMORY).read_text())
        else:
            self._guest.boot()

    async def freeze(self):
        await _step("freeze")
        self._guest.freeze()

    async def save(self, into):
        await _step("save")
        (into / STATE).write_text("state")
        (into / MEMORY).write_text(json.dumps(self._guest.memory))

    async def thaw(self):
        await _step("thaw")
        self._guest.run()

    async def write_to(self, layer):
        await _step("write_to")
        self._guest.use_disk(layer)

    async def begin_merge(self, base):
        await _step("begin_merge")
        self._base = base

    async def end_merge(self, *, keep):
        if keep:
            await _step("end_merge")
            rebase = ["rebase", "-u", "-b", self._base.name, "-F", layers.format_of(self._base)]
            await anyio.run_process(["qemu-img", *rebase, layers.top(Path())])
            self._guest.use_disk(layers.top(Path()))  # That has written the header's cluster anew.

    def resident_memory(self):
        return 0

    async def compact(self, saved):
        await _step("compact")


async def _step(name):
    try:
        await anyio.to_thread.run_sync(steps.report, f"vmm.{name}", abandon_on_cancel=True)
    except OSError as error:
        raise VmmRefused(f"the fake VMM refused {name}: {error.strerror}") from None


class Guest:
    def __init__(self, console):
        self.memory = None
        self._console = console
        self._running = False
        self._lock = threading.Lock()
        self._connections = set()
        self._waiting = []
        self._disk = layers.top(Path())
        found = (_read(layer) for layer in reversed(layers.chain(Path())))
        self._content = next(filter(None, found), b'{"runs": 0, "files": {}}')
        listener = socket.create_server(SOCKET, family=socket.AF_UNIX)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def boot(self):
        self.memory = {"boot": os.urandom(8).hex(), "runs": self._read_disk()["runs"], "files": {}}
        self.run()
        self._console.write(b"keelvm: listening\n")

    def run(self):
        disk = self._read_disk()
        if disk["runs"] != self.memory["runs"]:
            self._console.write(f"keelvm: fatal: {CORRUPT}\n".encode())
            self._console.close()
            return
        self.memory["runs"] += 1
        self._write_disk(disk | {"runs": self.memory["runs"]})
        self._running = True

    def freeze(self):
        with self._lock:
            self._running = False
            for sock in list(self._connections):
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def _read_disk(self):
        return json.loads(self._content)

    def _write_disk(self, disk):
        self._content = json.dumps(disk).encode()
        with open(self._disk, "r+b") as file:
            file.seek(OFFSETS[layers.format_of(self._disk)])
            file.write(self._content.ljust(ROOM, b"\0"))

    def use_disk(self, layer):
        self._disk = layer
        self._write_disk(self._read_disk())

    def _accept(self, listener):
        while True:
            threading.Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()

    def _serve(self, sock):
        self._connections.add(sock)
        with sock, suppress(OSError):
            if self._running and sock.recv(32) == b"CONNECT 2024\n":
                hello = {"version": 1, "boot": self.memory["boot"], "capabilities": ["init"]}
                sock.sendall(b"OK 1\n" + frames.encode(Kind.HELLO, hello))
                incoming = _frames(sock)
                for kind, body in incoming:
                    if kind is Kind.CALL:
                        sock.sendall(self._answer(frames.decode(body, dict), incoming))
        self._connections.remove(sock)

    def _answer(self, call, incoming):
        method, content = call["method"], b""
        if method == "idle" and self.memory["files"].pop("/run/idle", None):
            return frames.encode(Kind.REPLY, {})
        if method in ("idle", "accept"):  # It is idle only if told so, and never dials out.
            self._waiting.append(method)
            with suppress(OSError):
                list(incoming)
            self._waiting.remove(method)
            return b""
        if method in ("refusals", "records") and call.get("wait"):
            # Only a call that does not wait gets any.
            with suppress(OSError):
                list(incoming)
            return b""
        while method == "write" and (frame := next(incoming, (Kind.END,)))[0] is Kind.DATA:
            content += frame[1]
        try:
            if method in ("configure", "egress", "sync"):
                steps.report(f"guest.{method}")
            with self._lock:
                if not self._running:
                    return b""
                if method == "refusals":
                    return frames.encode(Kind.REPLY, self._refusals(call.get("offset", 0)))
                if method == "records":
                    return frames.encode(Kind.REPLY, {"jobs": [], "offset": 0})
                return self._carry_out(call, content) + frames.encode(Kind.REPLY, {})
        except OSError as error:
            return frames.encode(Kind.ERROR, to_failure(error, method))

    def _refusals(self, offset):
        """The names in /run/refused."""
        names = self.memory["files"].get("/run/refused", "").split()
        offset = self.memory["logged"] = max(offset, self.memory.get("logged", 0))
        return {"refusals": [{"name": name} for name in names[offset:]], "offset": offset}

    def _carry_out(self, call, content):
        disk, path = self._read_disk(), call.get("path", b"").decode()
        files = (self.memory if path.startswith("/run/") else disk)["files"]
        self.memory["files"]["/run/waiting"] = " ".join(sorted(self._waiting))
        match call["method"]:
            case "configure":
                self.memory["files"]["/run/configured"] = "yes"
                if "hostname" in call:
                    self.memory["files"]["/run/hostname"] = call["hostname"]
                if call.get("forked"):
                    self.memory["boot"] = os.urandom(8).hex()
            case "egress":
                self.memory["files"]["/run/allowed"] = " ".join(call.get("names", ()))
            case "write":
                files[path] = content.decode()
                self._write_disk(disk)
            case "read" if path not in files:
                raise os_error(errno.ENOENT, "open", path)
            case "read":
                data = files[path].encode()
                opened = frames.encode(Kind.EVENT, {"size": len(data), "mode": 0, "version": ""})
                return opened + frames.header(Kind.DATA, len(data)) + data
            case "connect":
                raise os_error(errno.ECONNREFUSED, "connect")
            case "stat":
                raise os_error(errno.ENOENT, "stat", path)
            case "export":
                return frames.header(Kind.DATA, 3) + b"tar"
            case "shutdown":
                threading.Thread(target=self._shut_down, daemon=True).start()
        return b""

    def _shut_down(self):
        time.sleep(0.005)  # The reply goes out first.
        with suppress(OSError):
            steps.report("guest.shutdown")
        self._console.write(b"keelvm: stopped\n")
        self._console.close()


def _read(layer):
    with open(layer, "rb") as file:
        return os.pread(file.fileno(), ROOM, OFFSETS[layers.format_of(layer)]).rstrip(b"\0")


def _frames(sock):
    reader = FrameReader()
    while data := sock.recv(1 << 16):
        reader.feed(data)
        yield from iter(reader.next, None)
