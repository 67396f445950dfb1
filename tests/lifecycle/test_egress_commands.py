"""`keelvm egress`, and what `exec` says of refusals, on the fake driver."""

import subprocess

import pytest

from keelvm import Sandbox
from keelvm.cli import refusals
from keelvm.egress import log
from keelvm.home.folders import Folder
from tests.lifecycle.support import start
from tests.support import KEELVM, keelvm


def refuse(name, port=None):
    log.write_refusal(Folder.named("dev").egress_log, name, port)


def test_a_file_of_rules_goes_wherever_a_rule_does(tmp_path):
    (tmp_path / "one").write_text("a.test\nb.test\n")
    (tmp_path / "two").write_text("c.test  # and this\n")
    with start("dev", allow=[f"@{tmp_path}/one"]):
        keelvm("egress", "allow", "dev", "@two", cwd=tmp_path, check=True)
        assert Sandbox.list()[0].allow == ["a.test", "b.test", "c.test"]
        keelvm("egress", "deny", "dev", "@one", cwd=tmp_path, check=True)
        assert Sandbox.list()[0].allow == ["c.test"]


def test_the_log_is_followed_until_the_sandbox_stops():
    box = start("dev")
    refuse("before.test")
    with subprocess.Popen([KEELVM, "egress", "log", "dev", "-f"], stdout=subprocess.PIPE) as follow:
        assert follow.stdout.readline().startswith(b"TIME")
        assert b"before.test  no rule allows it" in follow.stdout.readline()
        refuse("after.test", 22)
        assert b"after.test:22" in follow.stdout.readline()
        box.stop()
        assert (follow.stdout.read(), follow.wait()) == (b"", 0)


@pytest.mark.parametrize(
    ("code", "is_kept", "expected"),
    [
        (0, True, ""),
        (1, False, "reach a.test, b.test:22. To allow that: --allow a.test --allow b.test:22\n"),
        (1, True, "To allow that: keelvm egress allow dev a.test b.test:22 (or add --allow"),
    ],
)
def test_a_failed_command_names_what_was_refused_meanwhile(capfd, code, is_kept, expected):
    def command():
        for name, port in [("a.test", None), ("a.test", 443), ("b.test", 22)]:
            refuse(name, port)
        return code

    with start("dev") as box:
        earlier = log.EgressRecord(time=1, host="earlier.test", allowed=False)
        log.write(Folder.named("dev").egress_log, earlier)
        assert refusals.explained(box, command, is_kept=is_kept) == code
    said = capfd.readouterr().err
    assert (expected in said, bool(said), "earlier" in said) == (True, bool(code), False)
