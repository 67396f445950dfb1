"""Outside a keelvm guest, initd leaves the machine alone. Nothing here would act if it failed."""

import subprocess
import sys

import pytest

import vsock_rpc
from initd.boot import guard, settings
from initd.machine import Machine
from initd.system import identity
from initd.system.service import SystemService
from tests.support import Raw
from vsock_rpc.wire.system import Configure


@pytest.mark.parametrize(
    ("pid", "command_line", "expected"),
    [
        (1, "quiet keelvm.init", {}),
        (1, 'keelvm.init keelvm.root="LABEL=a b"', {"root": "LABEL=a b"}),
        (2, "quiet keelvm.init", None),
        (1, "quiet", None),
        (1, "keelvm.initrd xkeelvm.init", None),
        (1, 'note="a keelvm.init b"', None),
        (1, "quiet -- keelvm.init", None),
    ],
)
def test_the_guard_wants_pid_1_and_the_kernel_argument(monkeypatch, pid, command_line, expected):
    monkeypatch.setattr(guard, "_command_line", lambda: command_line)
    assert guard.arguments(pid) == expected


def test_init_does_nothing_when_the_guard_says_no(monkeypatch):
    from initd.boot import init

    acted = []
    for name in ("_boot", "_kill_everything"):
        monkeypatch.setattr(init, name, lambda *args, name=name: acted.append(name))
    monkeypatch.setattr(init, "Root", None)
    monkeypatch.setattr(init, "syscalls", None)
    with pytest.raises(SystemExit, match="not PID 1"):
        init.main()
    assert acted == []


@pytest.mark.parametrize(
    "call",
    [Configure(clock_ns=1), Configure(entropy=b"x"), Configure(hostname="x"), Configure(hosts={})],
)
async def test_a_plain_service_sets_no_clock_entropy_or_name(monkeypatch, call):
    for name in ("set_clock", "reseed"):
        monkeypatch.setattr(identity, name, lambda *args: pytest.fail("it acted"))
    with pytest.raises(vsock_rpc.Unsupported):
        await SystemService(Machine(), None, None, None, None).configure(call, None)


def test_a_plain_service_takes_no_ca_and_has_no_gateway(guest):
    with pytest.raises(vsock_rpc.Unsupported):
        guest.configure(ca="")
    with Raw(guest.address) as raw:
        assert raw.call(method="egress", names=["\n"])[1]["code"] == "unsupported"


def test_a_plain_service_has_no_default_address():
    done = subprocess.run([sys.executable, "-m", "initd"], capture_output=True)
    assert done.returncode == 2
    assert b"--listen" in done.stderr


def test_a_plain_service_says_that_it_has_no_cgroups(guest):
    assert {"init", "cgroups"}.isdisjoint(guest.info().capabilities)
    with pytest.raises(vsock_rpc.Unsupported, match="cgroups"):
        guest.run(["true"], max_pids=5)


@pytest.mark.parametrize("arguments", [{"disks": "two"}, {"rooot": "x"}])
def test_a_mistaken_kernel_argument_is_named(arguments):
    with pytest.raises(settings.BootError, match=f"keelvm.{next(iter(arguments))}"):
        settings.parse(arguments)


def test_the_guest_imports_neither_the_client_nor_its_libraries():
    script = "import sys, initd.boot.init; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "trio" in loaded
    assert {"vsock_rpc.client", "anyio", "pycparser", "pyroute2"}.isdisjoint(loaded)
