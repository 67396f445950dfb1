"""Control characters from a guest are shown as text, so that it cannot steer a terminal."""

import json
import subprocess
import sys

import pytest

import vsock_rpc
from keelvm.egress import log
from keelvm.home import records
from keelvm.home.folders import Folder
from tests.support import fake_guest, keelvm
from vsock_rpc.wire import frames
from vsock_rpc.wire.frames import Kind
from vsock_rpc.wire.harnesses import ServiceInfo

CODES = "é\x1b]0;title\x07\x9b2J\rx"
SHOWN = r"é\x1b]0;title\x07\x9b2J\rx"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path))
    (path := tmp_path / "sandboxes/box").mkdir(parents=True)
    records.save(path / "sandbox.json", records.Config(image=None))
    return Folder.existing("box")


def test_the_console_keeps_only_its_lines_and_tabs(folder):
    folder.console_file.write_bytes(f"one\ttwo\r\n{CODES}\n".encode() + b"\x9b")
    assert keelvm("console", "box").stdout.decode() == f"one\ttwo\n{SHOWN}\n\\x9b"


def test_the_egress_log_as_json(folder):
    log.write(folder.egress_log, log.EgressRecord(time=0, host="a", path=CODES, allowed=True))
    line = keelvm("egress", "log", "box", "--json").stdout.decode().removesuffix("\n")
    assert line.isprintable()
    assert json.loads(line)["path"] == CODES


def test_the_commands_log_lines():
    program = f"""
import atexit, logging, keelvm.cli
atexit.register(logging.getLogger("keelvm").warning, "%s", {CODES!r})
keelvm.cli.main()
"""
    done = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True)
    assert done.stderr.decode() == f"keelvm: {SHOWN}\n"


@pytest.mark.parametrize("code", ["os", "invalid", "unheard of"])
def test_a_failed_call(sockets, code):
    def answer(call):
        yield frames.encode(Kind.ERROR, {"code": code, "errno": 2, "message": CODES})

    with fake_guest(sockets / "s", answer) as address, vsock_rpc.connect(address) as guest:
        with pytest.raises((OSError, vsock_rpc.GuestError)) as caught:
            guest.files.stat("x")
    assert str(caught.value).endswith(SHOWN)


def test_a_failed_command_whose_result_keeps_the_output(guest):
    with pytest.raises(vsock_rpc.CommandFailed) as caught:
        guest.run("cat >&2; false", input=f"one\n{CODES}", text=True, check=True)
    assert str(caught.value).endswith(f"one\n{SHOWN}")
    assert caught.value.result.stderr == f"one\n{CODES}"


def test_a_failed_service():
    fields = dict.fromkeys(ServiceInfo.__struct_fields__)
    service = ServiceInfo(**fields | {"problem": CODES, "last_output": b"\x1b[2J"})
    message = str(vsock_rpc.ServiceFailed(service))
    assert SHOWN in message
    assert message.endswith("\n  \\x1b[2J")
