"""Jobs and file calls from many clients at once, over connections that are cut at random."""

import os
import random
import re
import time
from collections import Counter
from pathlib import Path

import anyio

import vsock_rpc
from initd.jobs.table import HISTORY
from initd.rpc.ledger import KEEP_SECONDS
from keelvm import Sandbox
from qemu_tests.support import busybox_image_file, processes_of
from tests.support import Cutter, noise, service_status

CLIENTS = 50
SPARE_CGROUPS = 4  # PID 1 keeps so many open, for later jobs.
MAX_GROWTH = 1.35  # Python's allocator keeps the arenas of its peak, which are a fifth more.
PATTERN = noise(1 << 18)


class Client:
    """Each step checks its own result. What must happen exactly once is also counted."""

    def __init__(self, guest, name, seed, scratch):
        self.guest, self.files, self.name = guest, guest.files, name
        self.rng = random.Random(f"{seed} {name}")
        self.folder, self.scratch = f"/soak/{name}", scratch / name
        self.jobs, self.appended = [], b""

    def some_bytes(self):
        return PATTERN[: int(len(PATTERN) ** self.rng.random())]

    def script(self, rest):
        self.jobs.append(f"{self.name}.{len(self.jobs)}")
        return ["sh", "-c", f"echo {self.jobs[-1]} >> /soak/ran; {rest}"]

    async def output(self):
        data, code = self.some_bytes(), self.rng.randrange(256)
        script = self.script(f"busybox head -c {len(data)} /pattern; echo e >&2; exit {code}")
        result = await self.guest.run(script)
        assert (result.stdout, result.stderr, result.exit_code) == (data, b"e\n", code)

    async def stdin(self):
        data = self.some_bytes()
        assert (await self.guest.run(self.script("exec cat"), input=data)).stdout == data

    async def detached(self):
        job = await self.guest.spawn(self.script(f"echo {self.name}"), detach=True)
        result = await (await self.guest.attach(job.id, text=True)).wait()
        assert (result.stdout, result.exit_code) == (f"{self.name}\n", 0)

    async def killed(self):
        job = await self.guest.spawn(self.script("sleep 999 & echo up; wait"))
        assert await anext(job.lines()) == "up"
        await job.kill(grace=0)
        assert (await job.wait()).signal == 9

    async def append(self):
        self.appended += (data := self.rng.randbytes(self.rng.randrange(1, 999)))
        await self.files.write(f"{self.folder}/log", data, append=True, sync=False)

    async def replace(self):
        await self.files.write(f"{self.folder}/file", data := self.some_bytes(), sync=False)
        assert await self.files.read(f"{self.folder}/file") == data

    async def names(self):
        """None of these could be repeated without an error."""
        await self.files.mkdir(f"{self.folder}/a", exist_ok=False)
        await self.files.rename(f"{self.folder}/a", f"{self.folder}/b")
        assert "b" in [entry.name async for entry in self.files.list(self.folder)]
        await self.files.remove(f"{self.folder}/b")

    async def tree(self):
        content = {str(n): self.some_bytes() for n in range(3)}
        (self.scratch / "up").mkdir(parents=True, exist_ok=True)
        for name, data in content.items():
            (self.scratch / "up" / name).write_bytes(data)
        await self.files.upload(self.scratch / "up", f"{self.folder}/tree", sync=False)
        await self.files.download(f"{self.folder}/tree", self.scratch / "down", expect="dir")
        assert {p.name: p.read_bytes() for p in (self.scratch / "down").iterdir()} == content

    async def work(self, steps, counts):
        mix = {self.output: 5, self.stdin: 2, self.detached: 1, self.killed: 1}
        mix |= {self.append: 5, self.replace: 4, self.names: 1, self.tree: 1}
        await self.append()
        for step in self.rng.choices(list(mix), list(mix.values()), k=steps - 1):
            await step()
        assert await self.files.read(f"{self.folder}/log") == self.appended
        counts.update({"steps": steps, "jobs": len(self.jobs)})


def held(box):
    """What a leak would add to, at both ends."""
    with vsock_rpc.connect(box.address) as guest:
        found = {"strays": len(list(guest.files.glob("/soak/*/**/.keelvm-*")))}
        targets = [entry.target or "" for entry in guest.files.list("/proc/1/fd")]
        cgroups = [re.search(r"/cgroup/jobs/\d+", target) for target in targets]
        found["PID 1's descriptors"] = cgroups.count(None)
        found["cgroups"] = max(SPARE_CGROUPS, len({match[0] for match in cgroups if match}))
        found["processes"] = sum(len(job.pids) for job in guest.jobs())
    for title, pid in {"our": os.getpid(), "the supervisor's": processes_of(box.name)[0]}.items():
        found[f"{title} descriptors"] = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return found


def with_a_plain_history(box):
    """PID 1's RSS at rest, once jobs with no output have pushed all others out of its history."""
    with vsock_rpc.connect(box.address) as guest:
        for _ in range(HISTORY):
            guest.run(["true"])
            guest.spawn(["true"], detach=True)
    time.sleep(12)  # Idle worker threads end after ten seconds.
    vsock_rpc.connect(box.address).close()
    time.sleep(1)
    with vsock_rpc.connect(box.address) as guest:
        return service_status(guest, "VmRSS") >> 10


def mixed(seed, scratch, steps):
    counts, started = Counter(), []

    async def client(address, name):
        async with vsock_rpc.connect_async(address, timeout=300, patience=120) as guest:
            await (one := Client(guest, name, seed, scratch)).work(steps // CLIENTS, counts)
            started.extend(one.jobs)

    async def everyone(address):
        async with anyio.create_task_group() as group:
            for number in range(CLIENTS):
                group.start_soon(client, address, f"c{number}")

    def budget(rng):
        return int(2 ** rng.uniform(6, 21))

    Sandbox.start("mixed", image=busybox_image_file(), warm=True).close()
    with Sandbox.connect("mixed", stopped_ok=True) as box:
        try:
            with vsock_rpc.connect(box.address) as guest:
                guest.files.write("/pattern", PATTERN)
                counts["PID 1's kB, idle"] = service_status(guest, "VmRSS") >> 10
            if steps > 2 * HISTORY:
                counts["PID 1's kB, with a full history"] = rested = with_a_plain_history(box)
            before = held(box)
            with Cutter(box.address, scratch / "cutter", budget, seed) as cutter:
                anyio.run(everyone, cutter.address)
            # What a client held stays for a grace period, if its goodbye was cut.
            deadline = time.monotonic() + 120
            while grown := {k: (before[k], n) for k, n in held(box).items() if n > before[k]}:
                assert time.monotonic() < deadline, grown
                counts.update(f"waits for {title}" for title in grown)
                time.sleep(1)
            with vsock_rpc.connect(box.address) as guest:
                assert sorted(guest.files.read_text("/soak/ran").split()) == sorted(started)
            counts["connections cut"] = cutter.cuts
            assert cutter.cuts
            if steps > 2 * HISTORY:
                time.sleep(KEEP_SECONDS)  # Results are kept for so long, for retries.
                counts["PID 1's kB, the same afterwards"] = now = with_a_plain_history(box)
                assert now < rested * MAX_GROWTH, dict(counts)
        finally:
            box.remove()
    return counts
