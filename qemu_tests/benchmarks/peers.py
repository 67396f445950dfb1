"""The other agents: qemu-guest-agent, envd and OpenSSH in our guest, and Quicksand on its own."""

import base64
import http.client
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from keelvm_build import cache
from keelvm_build.host import tools
from qemu_tests.benchmarks.report import timed
from qemu_tests.support import debian_image_file
from tests.support import dial, eventually, sh

AGENT_PORT, SSH_PORT, ENVD_PORT = 5001, 5002, 49983
CIPHERS = ("aes128-gcm@openssh.com", "chacha20-poly1305@openssh.com", "aes128-ctr")
PIECES = (64 << 10, 1 << 20, 4 << 20)
# ssh is handed the connected socket, so no relay stands between it and the device.
PASS_SOCKET = """
import socket, sys
from qemu_tests.benchmarks.peers import SSH_PORT, vsock
with vsock(sys.argv[1], SSH_PORT) as sock:
    socket.send_fds(socket.socket(fileno=1), [b"x"], [sock.fileno()])
"""
QUICKSAND = """
import asyncio, time
from quicksand import Accelerator, AlpineSandbox, NetworkMode
async def main():
    options = {"network_mode": NetworkMode.NONE, "memory": "1G", "cpus": 1, "boot_timeout": 300}
    began = time.perf_counter()
    async with AlpineSandbox(accel=Accelerator("%s"), **options) as box:
        assert (await box.execute("true")).exit_code == 0
        print(time.perf_counter() - began)
asyncio.run(main())
"""


def image():
    return debian_image_file("qemu-guest-agent", "openssh-server", "socat", "busybox-static")


def vsock(address, port):
    sock = dial(address)
    sock.sendall(b"CONNECT %d\n" % port)
    while (byte := sock.recv(1)) != b"\n":
        if not byte:
            sock.close()
            return None
    return sock


class GuestAgent:
    def __init__(self, box):
        box.spawn(f"exec qemu-ga -m vsock-listen -p 3:{AGENT_PORT} -t /run", detach=True)
        self.socket = eventually(lambda: vsock(box.address, AGENT_PORT))
        self.lines = self.socket.makefile("rb", 1 << 20)

    def call(self, name, **arguments):
        request = {"execute": f"guest-{name}", "arguments": arguments}
        self.socket.sendall(json.dumps(request).encode() + b"\n")
        return json.loads(self.lines.readline())["return"]

    def run(self, path, pause=0.0):
        """It has to be polled for the end."""
        pid = self.call("exec", path=path, **{"capture-output": True})["pid"]
        while not (status := self.call("exec-status", pid=pid))["exited"]:
            time.sleep(pause)
        assert status["exitcode"] == 0

    def tune(self, trial):
        """Find the sizes of piece that suit it best."""
        self.writes = min(PIECES, key=lambda n: timed(lambda: self.upload(trial, "/trial", n)))
        self.reads = min(PIECES, key=lambda n: timed(lambda: self.download("/trial", trial, n)))

    def download(self, path, target, piece_size=None):
        handle = self.call("file-open", path=path)
        with open(target, "wb") as file:
            while (piece := self.call("file-read", handle=handle, count=piece_size or self.reads))[
                "count"
            ]:
                file.write(base64.b64decode(piece["buf-b64"]))
        self.call("file-close", handle=handle)

    def upload(self, source, path, piece_size=None):
        """It has no fsync, so it is spared that."""
        handle = self.call("file-open", path=path, mode="w")
        with open(source, "rb") as file:
            while piece := file.read(piece_size or self.writes):
                self.call(
                    "file-write", handle=handle, **{"buf-b64": base64.b64encode(piece).decode()}
                )
        self.call("file-close", handle=handle)


class Envd:
    """E2B's agent, on one HTTP connection that stays open. `box` must have no network.

    A build that listens on vsock is reached as directly as keelvm is. An unmodified one listens on
    TCP, and is reached through socat in the guest, which adds to its time. `route` says which.
    """

    def __init__(self, box, program):
        box.files.upload(program, "/static/envd", sync=False)
        self.job = box.spawn(["/static/envd", "-isnotfc", "-no-cgroups", f"-port={ENVD_PORT}"])

        def listens_on_tcp():
            return f":{ENVD_PORT:X} " in sh(box, "cat /proc/net/tcp*")

        self.route = "on vsock"
        self.http = http.client.HTTPConnection("guest")
        self.http.auto_open = False
        self.http.sock = eventually(lambda: vsock(box.address, ENVD_PORT) or listens_on_tcp())
        if self.http.sock is True:
            self.route = "through socat"
            box.spawn(["socat", f"VSOCK-LISTEN:{ENVD_PORT}", f"TCP:127.0.0.1:{ENVD_PORT},nodelay"])
            self.http.sock = eventually(lambda: vsock(box.address, ENVD_PORT))

    def close(self):
        self.http.close()
        self.job.kill()

    def read(self, path):
        return self._request("GET", path)

    def write(self, path, content):
        """It writes in place, with no fsync."""
        self._request("POST", path, content, {"Content-Type": "application/octet-stream"})

    def _request(self, method, path, *rest):
        self.http.request(method, f"/files?path={path}", *rest)
        body = (response := self.http.getresponse()).read()
        assert response.status == 200, body
        return body


class Ssh:
    """Over one connection that is already open, with whichever cipher is fastest here."""

    def __init__(self, box, scratch):
        tools.run(["/usr/bin/ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", scratch / "key"])
        box.files.write("/root/.ssh/authorized_keys", (scratch / "key.pub").read_bytes())
        sh(box, "mkdir -p /run/sshd")
        server = "EXEC:/usr/sbin/sshd -i -o UsePAM=no,nofork"
        box.spawn(["socat", f"VSOCK-LISTEN:{SSH_PORT},fork", server], detach=True)
        eventually(lambda: vsock(box.address, SSH_PORT)).close()
        proxy = shlex.join([sys.executable, "-c", PASS_SOCKET.replace("\n", "\r"), box.address])
        self.words = {}
        for cipher in CIPHERS:
            options = {
                "ProxyCommand": proxy,
                "ProxyUseFdpass": "yes",
                "ControlMaster": "auto",
                "ControlPath": scratch / cipher,
                "ControlPersist": "yes",  # It ends with the guest.
                "StrictHostKeyChecking": "no",
                "UserKnownHostsFile": os.devnull,
                "LogLevel": "error",
                "IdentityFile": scratch / "key",
                "Ciphers": cipher,
                "MACs": "umac-64-etm@openssh.com",
            }
            flags = [f"-o{name}={value}" for name, value in options.items()]
            self.words[cipher] = ["ssh", "-F", os.devnull, *flags, "root@guest"]
            self.run("true", cipher)
        trial = "head -c 8M /dev/zero"
        self.cipher = min(CIPHERS, key=lambda cipher: timed(lambda: self.run(trial, cipher)))

    def run(self, command, cipher=None):
        words = [*self.words[cipher or self.cipher], command]
        subprocess.run(words, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)


def quicksand(accel, scratch):
    """A function for the seconds from its launch to its first command's result."""
    pins = Path(__file__).with_name("quicksand.txt")

    def install(into):
        tools.run([sys.executable, "-m", "pip", "install", "--no-deps", "-t", into, "-r", pins])

    packages = cache.entry("copy_of_Quicksand", [pins, sys.version], install)
    env = {"QUICKSAND_AUTO_INSTALL": "0", "PYTHONPATH": str(packages), "HOME": str(scratch)}
    return lambda: float(tools.run([sys.executable, "-S", "-c", QUICKSAND % accel], env=env))
