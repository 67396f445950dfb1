"""The guest's side of the gateway: its interface, names and ports, and what it refuses itself."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from initd.network.egress.resolver import MAX_NAMES
from keelvm import Sandbox
from keelvm_build import cache
from qemu_tests.support import describe, make_busybox_root
from tests.support import eventually, sh
from tests.upstream import NAMES, upstream

API, _, WILD = NAMES
HELLO = f"curl -sS https://{API}/hello"
SERVERS = """
import socket, time
held = [socket.create_server(("", port)) for port in (53, 80, 443)]
held.append(socket.socket(type=socket.SOCK_DGRAM))
held[-1].bind(("", 53))
print("up", flush=True)
time.sleep(600)
"""
FLOOD = f"""
import socket
sock = socket.socket(type=socket.SOCK_DGRAM)
sock.connect(("198.18.0.1", 53))
addresses = set()
for number in range({MAX_NAMES + 1}):
    sock.send(b"id\\1\\0\\0\\1\\0\\0\\0\\0\\0\\0\\5n%04d\\4test\\0\\0\\1\\0\\1" % number)
    addresses.add(address := sock.recv(512)[-4:])
    if number < 1000:
        socket.socket().connect_ex((socket.inet_ntoa(address), 9))
print(len(addresses))
"""
# It looks into the program that makes the interface, which takes the right to trace it.
SPY = """
import os, time
print("up", flush=True)
while not time.sleep(0.1):
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            if open(f"/proc/{pid}/cmdline").read().startswith("/ld.so"):
                os.listdir(f"/proc/{pid}/root")
        except (FileNotFoundError, ProcessLookupError):
            pass
"""
CONTAINER = f"""
set -e
ip() {{ /busybox ip "$@"; }}
inside() {{ nsenter -n -t $pid "$@"; }}
mkfifo /run/made
unshare -n sh -c 'echo > /run/made; exec sleep 600' > /dev/null 2>&1 & pid=$!
read < /run/made
echo 1 > /proc/sys/net/ipv4/ip_forward
ip link add type veth
ip link set veth1 netns $pid
ip addr add 172.17.0.1/24 dev veth0
ip link set veth0 up
inside /busybox ip addr add 172.17.0.2/24 dev veth1
inside /busybox ip link set veth1 up
inside /busybox ip route add default via 172.17.0.1
inside curl -sS https://{API}/hello https://in.wild.test/hello
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with upstream(tmp_path_factory.mktemp("server")) as state:
        (state.files / "hello").write_text("hello ")
        yield state


def refused(box, command):
    before = len(box.egress_log())
    assert box.run(command).exit_code
    return [(record.host, record.port, record.allowed) for record in box.egress_log()[before:]]


def test_with_no_rule_a_name_is_logged_once_for_each_job_that_asks(shared):
    with Sandbox.connect("shared") as box:
        for _ in range(2):
            assert refused(box, "getent ahosts Wanted.test") == [("wanted.test", None, False)]


@pytest.mark.slow
def test_the_first_rule_takes_no_port_and_other_ports_are_carried_or_logged(server):
    with (
        socket.create_server(("127.0.0.1", 0)) as database,
        ThreadPoolExecutor() as pool,
        Sandbox.start(warm=True) as box,
    ):
        servers = box.spawn(["python3", "-c", SERVERS])
        spy = box.spawn(["python3", "-c", SPY])
        assert next(servers.lines()) == next(spy.lines()) == "up"
        box.allow(server.rule(), f"*.db.test:5432=127.0.0.1:{database.getsockname()[1]}")
        assert b"PermissionError" in spy.wait(timeout=60).stderr
        assert sh(box, HELLO) == "hello "
        assert "Could not find" not in Path(describe(box.name).folder, "console.log").read_text()
        servers.kill()
        assert next(box.spawn(["python3", "-c", SERVERS]).lines()) == "up"

        def echo():
            database.settimeout(120)
            with database.accept()[0] as peer:
                peer.sendall(peer.recv(99))

        pool.submit(echo)
        assert sh(box, "exec 3<> /dev/tcp/a.db.test/5432; echo row >&3; head -1 <&3") == "row\n"
        assert refused(box, f"curl {API}:22") == [(API, 22, False)]
        box.deny("*.db.test:5432")
        assert refused(box, "curl a.db.test:5432") == [("a.db.test", 5432, False)]
        assert box.run(["curl", "192.0.2.1"], timeout=60).exit_code == 7

        before = len(box.egress_log())
        assert int(sh(box, ["python3", "-c", FLOOD])) == MAX_NAMES + 1
        assert 0 < len(box.egress_log()) - before <= 1000
        assert refused(box, f"curl {API}:23") == [(API, 23, False)]


@pytest.mark.slow
def test_containers_and_copies_reach_it(server):
    rules = [server.rule(), server.rule(WILD)]
    with Sandbox.start(warm=True, privileged=True, allow=rules) as box:
        assert "egress" in box.info().timeline  # The warm guest had made the interface.
        with cache.scratch() as root:
            box.files.upload(make_busybox_root(root) / "bin/busybox", "/busybox")
        assert sh(box, CONTAINER) == "hello " * 2

        address = sh(box, "getent hosts kept.test").split()[0]
        assert refused(box, "curl kept.test:21") == [("kept.test", 21, False)]
        with box.fork()[0] as copy:
            assert sh(copy, HELLO) == "hello "
            assert box.run(f"curl {address}:22").exit_code
            assert refused(copy, f"curl {address}:23") == [("kept.test", 23, False)]
            assert [record.port for record in copy.egress_log()] == [443, 23]
        eventually(
            lambda: b'"port":22' in Path(describe(box.name).folder, "egress.log").read_bytes()
        )


@pytest.mark.slow
def test_without_network_namespaces_the_gateway_is_on_loopback(server):
    with Sandbox.start(warm=True, privileged=True) as box:
        sh(box, "echo 0 > /proc/sys/user/max_net_namespaces")
        box.allow(server.rule(), server.rule(WILD))
        assert f"127.0.0.2\t{API}" in box.files.read_text("/etc/hosts")
        assert sh(box, f"{HELLO} https://a.wild.test/hello") == "hello " * 2
        sh(box, ["python3", "-c", "import socket; socket.create_server(('', 80))"])
