"""The bare mechanisms under keelvm, with none of its own work."""

import os
import re
import shutil
import subprocess

from msgspec import structs

from keelvm import Sandbox
from keelvm.home import snapshots
from keelvm.vmm import qemu
from keelvm.vmm.machine import ROOT_DISK
from keelvm_build import ext4
from keelvm_build.host import tools
from keelvm_build.qemu import find
from qemu_tests.benchmarks.peers import vsock

PORT = 5000
# No framing and no threads, with the same buffers, reads, writes, pipe and fsync.
SERVER = f"""
import fcntl, os, socket, subprocess
server = socket.socket(socket.AF_VSOCK)
for option in (socket.SO_VM_SOCKETS_BUFFER_MAX_SIZE, socket.SO_VM_SOCKETS_BUFFER_SIZE):
    server.setsockopt(socket.AF_VSOCK, option, 1 << 20)
server.bind((socket.VMADDR_CID_ANY, {PORT}))
server.listen()
print("listening", flush=True)
LOW_WATER = socket.SOL_SOCKET, socket.SO_RCVLOWAT
view = memoryview(bytearray(1 << 20))
def send(file):
    while count := file.readinto(view):
        peer.sendall(view[:count])
while True:
    with server.accept()[0] as peer:
        way = peer.recv(1)
        if way == b"<":
            with open("/big", "rb", buffering=0) as file:
                send(file)
        elif way == b"|":
            with subprocess.Popen(["cat", "/big"], stdout=-1, bufsize=0, pipesize=1 << 20) as cat:
                send(cat.stdout)
        else:
            with open("/copy", "wb", buffering=0) as file:
                while file.tell() < os.path.getsize("/big"):
                    count = 0
                    while count < len(view):
                        peer.setsockopt(*LOW_WATER, min(len(view) - count, 1 << 18))
                        count += peer.recv_into(view[count:])
                    file.write(view)
                os.fsync(file.fileno())
            peer.sendall(b"!")
        peer.setsockopt(*LOW_WATER, 1)
        peer.recv(1)
"""
SPAWN = """
import os, sys, time
for line in sys.stdin:
    began = time.perf_counter()
    os.waitpid(os.posix_spawn(sys.argv[1], sys.argv[1:], {}), 0)
    print(time.perf_counter() - began, flush=True)
"""


class Copier:
    def __init__(self, box, size):
        self.address, self.size = box.address, size
        self.job = box.spawn(["python3", "-c", SERVER])
        next(self.job.lines())

    def send(self, source):
        with vsock(self.address, PORT) as sock, open(source, "rb") as file:
            sock.sendall(b">")
            sock.sendfile(file)
            sock.recv(1)

    def receive(self, target, way=b"<"):
        with vsock(self.address, PORT) as sock, open(target, "wb") as file:
            sock.sendall(way)
            left = self.size
            while left:
                left -= file.write(sock.recv(1 << 20))


def spawner(box, program):
    """A function for the seconds of one posix_spawn and waitpid in the guest."""
    job = box.spawn(["python3", "-c", SPAWN, program], stdin=True)

    def once():
        job.stdin.write("\n")
        return float(next(job.lines()))

    return once


def empty_boot(box, scratch):
    """A function that boots the machine of `box`, with an init that exits at once."""
    snapshot = box.snapshot()
    folder = snapshots.path_of(snapshot)
    machine = snapshots.read(folder).machine
    for name in machine.read_only_files:
        shutil.copyfile(folder / name, scratch / name)
    Sandbox.remove_snapshot(snapshot)
    ext4.create(scratch / ROOT_DISK, 256 << 30)
    # The runtime's loader, given no program. The kernel then panics, which ends QEMU.
    machine = structs.replace(machine, arguments=[*machine.arguments, "rdinit=/keelvm/ld.so"])

    def boot():
        with open(os.memfd_create("ram"), "wb") as ram:
            words = qemu.arguments(machine, ram.fileno(), 0, 0, restoring=False)
            flags, options = words[:3], zip(words[3::2], words[4::2], strict=True)
            kept = [w for pair in options if not re.search("vsock|qmp", pair[1]) for w in pair]
            subprocess.run(
                tools.words([find(), *flags, *kept]),
                cwd=scratch,
                pass_fds=[ram.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                check=True,
            )

    return boot
