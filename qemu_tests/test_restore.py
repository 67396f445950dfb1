"""What stays with a sandbox's name while its VM is replaced: by a restore, a pause or a stop."""

import os
import signal
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import httpx
import pytest

from keelvm import Sandbox
from qemu_tests.support import alive, describe
from tests.support import eventually, keelvm, sh

SERVE = "mkdir -p /site; echo -n saved > /site/f; httpd -p 127.0.0.1:80 -h /site"


@pytest.fixture
def host_port(tmp_path):
    (tmp_path / "f").write_text("the host's")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def fetch(port):
    return httpx.get(f"http://127.0.0.1:{port}/f", trust_env=False, timeout=60).text


def published(name):
    [port] = describe(name).ports
    return int(port.split(":")[1])


def test_a_restore_keeps_forwards_and_ports_even_if_the_guest_hangs(busybox_image, host_port):
    with (
        Sandbox.start("undone", image=busybox_image, ports=["80"]) as box,
        box.forward(80) as forward,
        box.reverse(("127.0.0.1", host_port), 81),
    ):
        sh(box, f"{SERVE}; echo kept > /run/in-memory")
        port, snapshot = published("undone"), box.snapshot()
        for hangs in (False, True):
            sh(box, "echo -n later > /site/f; rm /run/in-memory; sync")
            assert fetch(forward.port) == fetch(port) == "later"
            vmm = describe("undone").vmm_pid
            if hangs:
                os.kill(vmm, signal.SIGSTOP)
            box.restore(snapshot)
            assert not alive(vmm)
            assert fetch(forward.port) == fetch(port) == "saved"
            said = sh(box, "hostname; cat /run/in-memory; wget -qO- http://127.0.0.1:81/f")
            assert said == "undone\nkept\nthe host's"
        box.snapshot()  # It cuts the supervisor's own connections.
        sh(box, "echo logged unasked")
        log = Path(describe("undone").folder, "history.log")
        eventually(lambda: "logged unasked" in log.read_text())
    box.remove()


@pytest.mark.slow
def test_the_commands_fork_and_restore_and_a_port_outlives_a_stop(busybox_image):
    def command(*words):
        return keelvm(*words, check=True).stdout.decode()

    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as probe:
        port = probe.server_port
    command("start", "first", "--image", busybox_image, "-p", f"{port}:80")
    command("exec", "first", "--", "sh", "-c", SERVE)
    command("snapshot", "create", "first", "served")
    command("exec", "first", "--", "sh", "-c", "echo -n later > /site/f")
    command("fork", "first", "second", "third")
    command("snapshot", "restore", "first", "served")
    assert fetch(port) == "saved"
    for name in ("second", "third"):
        said = command("exec", name, "--", "sh", "-c", "hostname; wget -qO- http://127.0.0.1/f")
        assert (said, describe(name).ports) == (f"{name}\nlater", [])

    command("stop", "first")
    with pytest.raises(httpx.ConnectError):
        fetch(port)
    command("start", "first")
    command("exec", "first", "--", "sh", "-c", "httpd -p 127.0.0.1:80 -h /site")
    assert fetch(port) == "saved"
    command("rm", "--force", "first", "second", "third")


@pytest.mark.slow
def test_a_sandbox_that_paused_when_idle_is_woken_by_a_call_and_by_exec(busybox_image):
    def wait_for_pause():
        eventually(lambda: describe("idle").state == "paused", 120)
        assert describe("idle").vmm_pid is None

    with Sandbox.start("idle", image=busybox_image, idle_timeout=2, on_idle="pause") as box:
        sh(box, "echo one > /run/in-memory")
        wait_for_pause()
        sh(box, "echo two >> /run/in-memory")
        wait_for_pause()
        assert keelvm("exec", "idle", "--", "cat", "/run/in-memory").stdout == b"one\ntwo\n"
        box.remove()
