"""The commands and the handles for many sandboxes, on the fake driver."""

import json
import os
import pickle
import re
import subprocess
import sys

import click
import pytest

from keelvm import CannotRestore, NoSuchSandbox, Sandbox
from keelvm.cli import cli
from qemu_tests.support import processes_of
from tests.lifecycle.support import BOTH, contents, start, states, used
from tests.support import KEELVM, keelvm


@pytest.fixture
def three():
    for name, task in {"one": "a", "two": "a", "other": "b"}.items():
        used(name, labels={"task": task}).close()


@pytest.fixture
def call(capfd):
    """Runs a command in this process, which has the fake driver. Returns its code and output."""

    def call(*words):
        capfd.readouterr()
        code = cli.main(words, "keelvm", standalone_mode=False)
        return code or 0, "".join(capfd.readouterr())

    return call


def test_ls_and_stats_filter_by_label(three, call):
    call("start", "new", "--no-warm", "-l", "team", "--label", "note=x=y", "-p", "80")
    assert call("ls", "-q", "-l", "task=a") == (0, "one\ntwo\n")
    assert call("ls", "-q", "-l", "task", "-l", "team") == (0, "")
    header, row = (line.split() for line in call("ls", "-l", "team")[1].splitlines())
    assert header[5:] == ["IMAGE", "PARENT", "AGE", "USED", "DISK", "PORTS", "LABELS"]
    assert row[-2:] == [Sandbox.list()[0].ports[0], "team=,note=x=y"]
    assert (row[6], row[8][-1]) == (Sandbox.list()[0].source, "s")
    call("stop", "two")
    [found] = json.loads(call("stats", "-l", "task=a", "--json")[1])
    assert (found["name"], found["memory_used"] > 0, found["disk_used"] > 0) == ("one", True, True)


def test_stop_restart_and_rm_take_names_a_label_or_all(three, call):
    before = processes_of("other")
    assert call("stop", "-l", "task=a") == (0, "")
    assert states() == {"one": "stopped", "two": "stopped", "other": "running"}
    assert call("restart", "one", "other")[0] == 0
    assert processes_of("other") != before
    with Sandbox.connect("one") as box:
        assert contents(box) == {"disk"}
    code, said = call("rm", "--all")  # The one that can go does.
    assert (code, said.count("stop it first"), states().keys()) == (1, 2, {"one", "other"})
    assert (call("rm", "-f", "--all"), states()) == ((0, ""), {})


def test_a_mistake_in_the_choice_touches_nothing(three, call, monkeypatch):
    for words in ([], ["one", "--all"], ["one", "-l", "task=b"]):
        with pytest.raises(click.UsageError, match="names, or --label, or --all"):
            call("rm", "-f", *words)
    with pytest.raises(click.UsageError, match="given twice"):
        call("rm", "-f", "-l", "task=b", "-l", "task")
    with pytest.raises(NoSuchSandbox):
        call("rm", "-f", "one", "typo")
    start("keyed", allow=["example.com"], secrets={"KEY@example.com": "hush"}).close()
    monkeypatch.delenv("KEY", raising=False)
    with start() as throwaway:
        code, said = call("restart", "keyed", throwaway.name)
        assert (code, "has no value" in said, "would delete" in said) == (1, True, True)
        assert list(states().values()) == ["running"] * 5


def test_fork_makes_all_its_named_copies_or_none(host, call):
    with used("dev"):
        host.fail("vmm.thaw", skip=2)
        with pytest.raises(CannotRestore):
            call("fork", "dev", "a", "b")
        assert states() == {"dev": "running"}
        call("fork", "dev", "a", "b")
    assert states() == {"a": "running", "b": "running", "dev": "stopped"}


def test_a_pickled_handle_reaches_that_sandbox_and_owns_nothing():
    program = """
import pickle, sys
with pickle.load(sys.stdin.buffer) as box:
    print(box.files.read_text("/run/memory"))
"""
    with used("dev", allow=["example.com"], secrets={"KEY@example.com": "hush-hush"}) as box:
        pickled = pickle.dumps(box)
        assert subprocess.check_output([sys.executable, "-c", program], input=pickled) == b"kept\n"
        assert (contents(box), b"hush-hush" in pickled) == (BOTH, False)
        box.remove()
    with used("dev"), pytest.raises(NoSuchSandbox):
        contents(pickle.loads(pickled))


def test_emulation_is_noted_once(caplog):
    for _ in range(2):
        start().stop()
    assert caplog.text.count("using emulation") == 1


def test_help_has_each_command_in_one_section():
    sections = keelvm("--help", text=True).stdout.split("\n\n")[3:]
    listed = re.findall(r"^  (\S+)", "\n".join(sections), re.MULTILINE)
    with click.Context(cli) as ctx:
        shown = [name for name in cli.list_commands(ctx) if not cli.get_command(ctx, name).hidden]
    assert (len(sections), sorted(listed)) == (6, shown)


def test_bash_completes_commands_and_names(three):
    Sandbox.connect("one").snapshot("saved")
    script = """
        eval "$(keelvm completion bash)"
        for line in 'rest' 'exec o' 'stop one t' 'snapshot restore one s'; do
            COMP_WORDS=(keelvm $line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); COMPREPLY=()
            _keelvm_completion keelvm; echo "${COMPREPLY[*]}"
        done
    """
    env = os.environ | {"PATH": f"{os.path.dirname(KEELVM)}:{os.environ['PATH']}"}
    found = subprocess.check_output(["bash", "-c", script], env=env, text=True)
    assert found.splitlines() == ["restart", "one other", "two", "saved"]
