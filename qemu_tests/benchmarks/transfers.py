"""Moving data."""

import filecmp
import os
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import vsock_rpc
from qemu_tests.benchmarks import calls, floors, peers
from qemu_tests.benchmarks.report import clocked, p99, timed
from tests.support import KEELVM, noise, sh

SIZE = 256 << 20
AGENT, FLOOR = "qemu-guest-agent", "bare vsock"
ROUNDS = 9
AGENT_SHARE = 32  # It would take minutes for the whole size, so its time for a part is scaled up.


def make_file(path, size):
    with open(path, "wb") as file:
        file.writelines([noise(1 << 20)] * (size >> 20))
    return path


def make_tree(folder, files):
    for n in range(files):
        (folder / str(n // 100)).mkdir(parents=True, exist_ok=True)
        (folder / f"{n // 100}/{n}").write_bytes(noise(1000, n))
    return folder


def files(report, scratch):
    source, copy = make_file(scratch / "big", SIZE), scratch / "copy"
    with calls.start() as box:
        box.files.upload(source, "/big")
        agent, floor = peers.GuestAgent(box), floors.Copier(box, SIZE)
        part = make_file(scratch / "part", SIZE // AGENT_SHARE)
        box.files.upload(part, "/part")
        agent.tune(make_file(scratch / "trial", 4 << 20))

        def prepare():
            assert not copy.exists() or filecmp.cmp(source, copy, shallow=False)
            copy.unlink(missing_ok=True)
            if box.files.exists("/copy"):
                assert box.files.stat("/copy").size == SIZE
                assert box.files.read("/copy", offset=SIZE - (1 << 20)) == noise(1 << 20)
            sh(box, "rm -f /copy; sync")

        outward = {
            FLOOR: clocked(lambda: floor.receive(copy)),
            "keelvm": clocked(lambda: box.files.download("/big", copy)),
            AGENT: lambda: AGENT_SHARE * timed(lambda: agent.download("/part", part)),
        }
        inward = {
            FLOOR: clocked(lambda: floor.send(source)),
            "keelvm": clocked(lambda: box.files.upload(source, "/copy")),
            AGENT: lambda: AGENT_SHARE * timed(lambda: agent.upload(part, "/part")),
        }
        for way, contenders, least in (("out", outward, 10), ("in", inward, 5)):
            title = f"256 MiB file {way}"
            seconds = report.race(title, contenders, ROUNDS, prepare, slow=[AGENT])
            for peer, bound in {AGENT: least, FLOOR: 0.8}.items():
                ratio = seconds[peer] / seconds["keelvm"]
                report.target(f"{title}, against {peer}", ratio, least=bound, chart=True)


def output(report, scratch):
    with calls.start() as box:
        box.files.upload(make_file(scratch / "big", SIZE), "/big")
        floor, ssh = floors.Copier(box, SIZE), peers.Ssh(box, scratch)
        openssh = f"ssh, {ssh.cipher.partition('@')[0]}"

        def cat():
            box.run(["cat", "/big"], max_output=0, check=True)

        contenders = {
            FLOOR: clocked(lambda: floor.receive(os.devnull, b"|")),
            "keelvm": clocked(cat),
            openssh: clocked(lambda: ssh.run("cat /big")),
        }
        seconds = report.race("256 MiB of a job's stdout", contenders, ROUNDS, slow=[openssh])
        for name, peer, least in (("ssh", openssh, 1), (FLOOR, FLOOR, 0.8)):
            ratio = seconds[peer] / seconds["keelvm"]
            report.target(f"256 MiB of stdout, against {name}", ratio, least=least, chart=True)
        pings_during(report, box, cat)


def pings_during(report, box, work):
    def ping():
        time.sleep(0.02)
        return other.ping()

    with vsock_rpc.connect(box.address) as other, ThreadPoolExecutor() as pool:
        quiet, busy = [ping() for _ in range(100)], []
        while len(busy) < 200:
            copying = pool.submit(work)
            while not copying.done():
                busy.append(ping())
            copying.result()
    report.add(
        "Ping, 20 ms apart", "s", {"idle": quiet, "during that copy": busy, "its p99": [p99(busy)]}
    )
    report.target("Ping's p99 over the idle median", p99(busy) / statistics.median(quiet), most=20)


def trees(report, scratch):
    with calls.start() as box:
        box.files.upload(make_tree(scratch / "tree", 5000), "/tree")
        rounds = count()

        def shell(script):
            words = ["bash", "-eo", "pipefail", "-c", script, KEELVM, box.name]
            return lambda: timed(
                lambda: subprocess.run([*words, str(next(rounds))], cwd=scratch, check=True)
            )

        tar_in = 'tar c tree | "$0" exec -i $1 sh -c "tar x --one-top-level=/in$2 && sync -f /"'
        tar_out = '"$0" exec $1 tar c -C / tree | tar x --one-top-level=out$2'
        contenders = {
            "in, tar through exec": shell(tar_in),
            "in, keelvm cp": shell('"$0" cp tree $1:/in$2'),
            "out, tar through exec": shell(tar_out),
            "out, keelvm cp": shell('"$0" cp $1:/tree out$2'),
        }
        report.race("5,000 files of 1 kB", contenders)
