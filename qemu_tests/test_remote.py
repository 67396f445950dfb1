"""A real `keelvm serve` as a remote host."""

import os
import subprocess
import sys
import tarfile

import e2b
import pytest

from keelvm import Sandbox
from keelvm_build.images import bases, making
from qemu_tests import manual
from qemu_tests.e2b_api.support import Server
from tests import remote
from tests.support import KEELVM, keelvm, noise, seq

# The server gets a namespace of its own, at the far end of a veth pair.
IN_NAMESPACES = """
ip link set lo up; ip link add near type veth peer name far
ip address add 10.99.0.1/30 dev near; ip link set near up
unshare --net sh -ec 'touch made
    until ip address add 10.99.0.2/30 dev far 2> /dev/null; do sleep 0.1; done
    ip link set far up
    exec "$0" serve --listen 10.99.0.2:8024 --tls-cert server.pem > env' "$0" &
trap 'kill $!' EXIT
until [ -e made ]; do sleep 0.1; done
ip link set far netns $!
until [ -s env ]; do kill -0 $!; sleep 0.1; done
. ./env
KEELVM_CA=$PWD/server-ca.pem "$@"
"""
SOAK = """
import pathlib, tests.fixtures
from qemu_tests.soak.mixed import mixed
print(dict(mixed(1, pathlib.Path.cwd(), 150)))
"""


@pytest.mark.slow
def test_files_output_and_shells_outlast_a_killed_server(tmp_path, tools_disk, monkeypatch):
    pem, ca = remote.certificate(tmp_path)
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path / "server"))
    (server := Server(monkeypatch, "--listen=127.0.0.1", f"--tls-cert={pem}")).start()
    monkeypatch.setenv("KEELVM_CA", str(ca))
    try:
        with Sandbox.start(memory="512M", harnesses=[tools_disk]) as box, box.shell() as shell:
            shell.run("cd /tmp")
            box.files.write("/tmp/data", data := noise(5 << 20))
            job = box.spawn("seq 300000; until [ -e /go ]; do sleep 0.1; done; /opt/tools/hello")
            lines = job.lines()
            assert next(lines) == "1"
            server.stop("kill")
            server.start()
            assert shell.run("touch /go; pwd").stdout == b"/tmp\n"
            assert job.wait().stdout == seq(300000) + b"hello from /opt/tools/hello\n"
            keelvm("cp", f"{box.name}:/tmp/data", tmp_path / "copy", check=True)
            assert (tmp_path / "copy").read_bytes() == data
            assert keelvm("exec", box.name, "--", "sh", "-c", "exit 3").returncode == 3
        assert Sandbox.list(host="") == []
    finally:
        server.stop()


@pytest.mark.slow
def test_e2bs_api_does_not_fill_a_clients_secret_from_the_servers_environment(monkeypatch):
    monkeypatch.setenv("PRIVATE", "the server's")
    (server := Server(monkeypatch, "--listen=127.0.0.1", "--allow=a.test=127.0.0.1:1")).start()
    try:
        with Sandbox.start(allow=["a.test"], secrets={"PRIVATE@a.test": "the client's"}) as box:
            box.snapshot("saved")
        with pytest.raises(e2b.SandboxException, match="PRIVATE has no value"):
            e2b.Sandbox.create("saved")
    finally:
        server.stop()


@pytest.mark.huge
def test_a_root_is_exported(tmp_path, busybox_image):
    with remote.serving() as server, Sandbox.start(image=busybox_image, host=server.url) as box:
        box.export(tmp_path / "root.tar")
    with tarfile.open(tmp_path / "root.tar") as tar:
        assert any(name.endswith("bin/busybox") for name in tar.getnames())


@pytest.mark.huge
@pytest.mark.timeout(1800)
def test_the_service_tests_pass_through_a_server():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not huge", "qemu_tests/services"]
    subprocess.run(
        command, cwd=manual.DOCS.parent, env=os.environ | {"KEELVM_TEST_REMOTE": "1"}, check=True
    )


@pytest.mark.huge
@pytest.mark.timeout(1800)
def test_the_mixed_soak_passes_over_tls_from_another_network_namespace(tmp_path, busybox_image):
    making.base_image(bases.MINIMAL)
    Sandbox.start(image=busybox_image).stop()  # No part can be downloaded in there.
    remote.certificate(tmp_path, "10.99.0.2")
    unshare = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
    command = [*unshare, "sh", "-ec", IN_NAMESPACES, KEELVM, sys.executable, "-c", SOAK]
    env = os.environ | {"PYTHONPATH": str(manual.DOCS.parent)}
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
