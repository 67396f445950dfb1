"""`make bench`: keelvm beside the bare mechanisms under it, in one VM and one run."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from keelvm import Sandbox
from keelvm_build import debian
from tests.support import KEELVM, dial, noise, service_status, sh

ROUNDS = 3
SIZE = 256 << 20
SMALL_FILES = 5000
BARE_PORT = 5000

# The floor: no framing and no threads, with the same buffers, reads, writes and fsync.
BARE_SERVER = f"""
import os, socket
server = socket.socket(socket.AF_VSOCK)
for option in (socket.SO_VM_SOCKETS_BUFFER_MAX_SIZE, socket.SO_VM_SOCKETS_BUFFER_SIZE):
    server.setsockopt(socket.AF_VSOCK, option, 1 << 20)
server.bind((socket.VMADDR_CID_ANY, {BARE_PORT}))
server.listen()
print("listening", flush=True)
LOW_WATER = socket.SOL_SOCKET, socket.SO_RCVLOWAT
view = memoryview(bytearray(1 << 20))
while True:
    with server.accept()[0] as peer:
        if peer.recv(1) == b"<":
            with open("/big", "rb", buffering=0) as file:
                while count := file.readinto(view):
                    peer.sendall(view[:count])
        else:
            with open("/copy", "wb", buffering=0) as file:
                while file.tell() < {SIZE}:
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
BARE_SPAWN = """
import os, statistics, sys, time
def once():
    began = time.perf_counter()
    os.waitpid(os.posix_spawn(sys.argv[1], sys.argv[1:], {}), 0)
    return time.perf_counter() - began
print(statistics.median(once() for _ in range(50)))
"""


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def compare(title, peer_name, peer, ours, prepare=lambda: None):
    """The two take turns, so that a drift in the machine's speed falls on both."""
    times = {work: [] for work in (peer, *ours.values())}
    for _ in range(ROUNDS):
        for work, seconds in times.items():
            prepare()
            seconds.append(timed(work))
    print(title)
    for name, work in {peer_name: peer, **ours}.items():
        median, ratio = statistics.median(times[work]), statistics.median(times[peer])
        spread = f"{min(times[work]):.2f} to {max(times[work]):.2f}"
        print(f"  {name:<22} {median:6.2f} s ({spread})  x{median / ratio:.2f}", flush=True)


def bare(box, direction):
    sock = dial(box.address)
    sock.sendall(b"CONNECT %d\n" % BARE_PORT)
    while sock.recv(1) != b"\n":
        pass
    sock.sendall(direction)
    return sock


def calls(box, scratch):
    debian.unpack(list(debian.download("busybox_package", ["busybox-static"]).iterdir()), scratch)
    box.files.upload(scratch / "usr/bin/busybox", "/static/true")
    print(f"ping {statistics.median(box.ping() for _ in range(200)) * 1000:.1f} ms")
    busy = box.spawn("for i in {1..20}; do while :; do :; done & done; echo up; wait")
    next(busy.lines())
    print(f"ping by 20 busy loops {statistics.median(box.ping() for _ in range(50)) * 1000:.1f} ms")
    busy.kill()
    for program in ("/static/true", "/bin/true"):
        floor = float(sh(box, ["python3", "-c", BARE_SPAWN, program]))
        ours = statistics.median(timed(lambda p=program: box.run([p])) for _ in range(50))
        print(f"run {program} {ours * 1000:.0f} ms, bare posix_spawn {floor * 1000:.0f} ms")


def large_file(box, scratch):
    source, copy = scratch / "big", scratch / "copy"
    source.write_bytes(noise(1 << 20) * (SIZE >> 20))
    box.files.upload(source, "/big")
    server = box.spawn(["python3", "-c", BARE_SERVER])
    next(server.lines())

    def bare_in():
        with bare(box, b">") as sock, open(source, "rb") as file:
            sock.sendfile(file)
            sock.recv(1)

    def bare_out():
        with bare(box, b"<") as sock, open(copy, "wb") as file:
            while file.tell() < SIZE:
                file.write(sock.recv(1 << 20))

    def write():
        with open(source, "rb") as file:
            box.files.write("/copy", file)

    def stream():
        with open(copy, "wb") as file:
            file.writelines(box.files.stream("/big"))

    def prepare():
        copy.unlink(missing_ok=True)
        sh(box, "rm -f /copy; sync")

    inward = {"write": write, "upload": lambda: box.files.upload(source, "/copy")}
    compare("256 MiB in", "bare vsock", bare_in, inward, prepare)
    outward = {"stream": stream, "download": lambda: box.files.download("/big", copy)}
    outward["a job's stdout"] = lambda: box.run(["cat", "/big"], max_output=0)
    compare("256 MiB out", "bare vsock", bare_out, outward, prepare)
    server.kill()


def small_files(box, scratch):
    for n in range(SMALL_FILES):
        (scratch / f"tree/{n % 50}").mkdir(parents=True, exist_ok=True)
        (scratch / f"tree/{n % 50}/{n}").write_bytes(noise(1000, n))
    box.files.upload(scratch / "tree", "/tree")
    rounds = iter(range(100))

    def shell(script):
        words = ["bash", "-eo", "pipefail", "-c", script, KEELVM, box.name, str(next(rounds))]
        subprocess.run(words, cwd=scratch, check=True)

    tar_in = 'tar c tree | "$0" exec -i $1 sh -c "tar x --one-top-level=/in$2 && sync -f /"'
    cp_in = {"keelvm cp": lambda: shell('"$0" cp tree $1:/in$2')}
    compare("5,000 files in", "tar through exec", lambda: shell(tar_in), cp_in)
    tar_out = '"$0" exec $1 tar c -C / tree | tar x --one-top-level=out$2'
    cp_out = {"keelvm cp": lambda: shell('"$0" cp $1:/tree out$2')}
    compare("5,000 files out", "tar through exec", lambda: shell(tar_out), cp_out)


def starts(box, scratch):
    """From launch to the first command's result, for a guest of 2 GB."""
    boxes = []

    def start(**options):
        boxes.append(Sandbox.start(memory="2G", **options))
        boxes[-1].run(["true"], check=True)

    def stop_all():
        while boxes:
            boxes.pop().stop()

    start(kernel="tuned")  # So that no build is timed.
    start(warm=True)
    began = time.perf_counter()
    name = boxes[-1].snapshot()
    print(f"a snapshot takes {time.perf_counter() - began:.2f} s")
    ours = {
        "cold, tuned kernel": lambda: start(kernel="tuned"),
        "warm": lambda: start(warm=True),
        "from a snapshot": lambda: start(snapshot=name),
    }
    compare("launch to first command", "cold", start, ours, stop_all)
    vmm = next(info.vmm_pid for info in Sandbox.list() if info.name == boxes[-1].name)
    [ram] = {
        fd.stat().st_blocks
        for fd in Path(f"/proc/{vmm}/fd").iterdir()
        if "-ram" in str(fd.readlink())
    }
    own = int(Path(f"/proc/{vmm}/status").read_text().partition("RssAnon:")[2].split()[0]) << 10
    print(f"a restored one holds {ram * 512 / 1e6:.0f} MB of RAM, and QEMU {own / 1e6:.0f} MB")
    stop_all()
    Sandbox.remove_snapshot(name)


def main():
    parts = {"starts": starts, "calls": calls, "large": large_file, "small": small_files}
    Sandbox.start().stop()  # So that no build is timed.
    began = time.perf_counter()
    with Sandbox.start() as box, tempfile.TemporaryDirectory() as scratch:
        box.run(["true"])
        print(f"launch to first command {time.perf_counter() - began:.1f} s", box.info().timeline)
        print(f"PID 1's RSS {service_status(box, 'VmRSS') / 1e6:.1f} MB")
        for name in sys.argv[1:] or parts:
            parts[name](box, Path(scratch))


if __name__ == "__main__":
    main()
