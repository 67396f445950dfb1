"""The real agents, against a scripted model. `make test-agents` runs all five."""

import os
import pty
import re
import subprocess
import termios
from contextlib import suppress
from pathlib import Path

import pytest

from keelvm import Sandbox
from keelvm.vmm import layers
from qemu_tests.agents.example import COMMAND, PASSWORD, environment, example
from qemu_tests.agents.installing import installed
from qemu_tests.agents.model import DONE, HOSTS, KEY, model
from tests import repos
from tests.repos import git
from tests.support import read_until

ANTHROPIC, OPENAI, GOOGLE = HOSTS
# The variable for its key, that key's host, and its file of instructions.
AGENTS = {
    "claude": ("ANTHROPIC_API_KEY", ANTHROPIC, ".claude/CLAUDE.md"),
    "codex": ("OPENAI_API_KEY", OPENAI, ".codex/AGENTS.md"),
    "gemini": ("GEMINI_API_KEY", GOOGLE, ".gemini/GEMINI.md"),
    "opencode": ("ANTHROPIC_API_KEY", ANTHROPIC, ".config/opencode/AGENTS.md"),
    "mini-swe-agent": ("ANTHROPIC_API_KEY", ANTHROPIC, None),
}


def found_in(path, words):
    """Only where the file has data: reading a hole in a guest's RAM would fill it."""
    found, at = set(), 0
    with open(path, "rb", buffering=0) as file, suppress(OSError):  # No data follows.
        while True:
            at = os.lseek(file.fileno(), at, os.SEEK_DATA)
            end = min(os.lseek(file.fileno(), at, os.SEEK_HOLE), at + (64 << 20))
            data = os.pread(file.fileno(), end - at + 64, at)
            found |= {word for word in words if word.encode() in data}
            at = end
    return found


def found_in_changed_pages(pid, words):
    """Those of a copy's RAM that only its QEMU has."""
    found = set()
    with open(f"/proc/{pid}/pagemap", "rb") as table, open(f"/proc/{pid}/mem", "rb") as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            start, end = (int(word, 16) for word in line.split()[0].split("-"))
            if " rw-p " in line and end - start >= 1 << 20:
                marks = os.pread(table.fileno(), (end - start) // 512, start // 512)[7::8]
                for run in re.finditer(rb"[\x80-\x9f]+", marks):  # Present, and no file's.
                    data = os.pread(memory.fileno(), len(run[0]) << 12, start + (run.start() << 12))
                    found |= {word for word in words if word.encode() in data}
    return found


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_readmes_command(tmp_path):
    assert COMMAND in (Path(__file__).parents[2] / "README.md").read_text()
    words, seen = [KEY, PASSWORD, "OPENAI_API_KEY-placeholder", "def unique(words)"], {}

    def look_into_guests():
        for info in Sandbox.list():
            with suppress(OSError):  # It has just ended.
                if info.name.startswith("codex-") and info.vmm_pid:
                    fds = Path(f"/proc/{info.vmm_pid}/fd").iterdir()
                    rams = [fd for fd in fds if re.search("-ram|/memory", os.readlink(fd))]
                    found = seen.setdefault(info.name, set())
                    found |= found_in_changed_pages(info.vmm_pid, words)
                    for file in (*rams, *layers.chain(Path(info.folder))):
                        found |= found_in(file, words)

    with example(tmp_path) as run:
        run.api.on_result = look_into_guests
        done = subprocess.run(run.words, cwd=run.app, env=run.env, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    header, *rows = (line.split() for line in done.stdout.splitlines())
    assert header == ["BRANCH", "FILES", "LINES", "AGENT", "CHECK", "TRANSCRIPT"]
    assert sorted(" ".join(row[1:6]) for row in rows) == [
        "1 +1 -0 ok failed",
        "1 +1 -1 ok passed",
        "2 +2 -1 ok passed",
    ]
    assert repos.branches(run.app) == [*(row[0] for row in rows), "main"]
    assert all(DONE in Path(" ".join(row[6:])).read_text() for row in rows)
    assert list(seen.values()) == [set(words[2:])] * 3
    assert run.api.keys == {KEY}
    assert "1 file (.env)" in done.stderr
    assert "refused" not in done.stderr
    assert not [info for info in Sandbox.list() if info.name.startswith("codex-")]


@pytest.mark.huge
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("name", AGENTS)
def test_each_agent_works_and_goes_on_with_its_conversation(name, tmp_path):
    variable, host, instructions = AGENTS[name]
    app, env = repos.make(tmp_path / "app"), environment(tmp_path, **{variable: KEY})
    repos.write(tmp_path / "home", {instructions or "unused": "Always rhyme."})
    command = ["keelvm", "agent", installed(name, tmp_path), "--name", name]
    with model(tmp_path, "sudo id -u > first", "id -un > second") as api:
        for prompt in ("fix the flaky test, as in Tuesday's ticket", "it is still flaky"):
            words = [*command, "--allow", api.rules[host], prompt]
            done = subprocess.run(words, cwd=app, env=env, capture_output=True, text=True)
            assert (done.returncode, "refused" in done.stderr) == (0, False), done.stderr
    shown = [git(app, "show", f"keelvm/{name}.2:{file}") for file in ("first", "second")]
    assert (shown, api.keys) == (["0", "user"], {KEY})
    history, changes, log = (
        subprocess.check_output(["keelvm", *words, name], env=env, text=True)
        for words in (["history"], ["diff"], ["egress", "log"])
    )
    assert re.search(r"exited 0 .* run the agent: it is still flaky\n", history)
    assert ("A /home/user/app/second\n" in changes, host in log) == (True, True)
    if instructions:
        assert "Tuesday" in api.seen[-1]
        assert "Always rhyme." in api.seen[-1]


@pytest.mark.huge
@pytest.mark.timeout(1200)
def test_claude_on_a_terminal_asks_no_question_first(tmp_path):
    app, env = repos.make(tmp_path / "app"), environment(tmp_path, ANTHROPIC_API_KEY=KEY)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 120))
    with model(tmp_path, "echo fixed > b") as api:
        words = ["keelvm", "agent", installed("claude", tmp_path), "--branch", "fix"]
        words += ["--allow", api.rules[ANTHROPIC]]
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        with subprocess.Popen(words, cwd=app, env=env, **streams) as process:
            steps = [(b"", b"cycle"), (b"flaky", b"flaky"), (b"\r", b"should"), (b"/exit", b"exit")]
            for typed, awaited in [*steps, (b"\r", b"conversation")]:
                os.write(ours, typed)
                read_until(ours, awaited, 300)
    os.close(ours), os.close(theirs)
    assert (process.returncode, git(app, "show", "fix:b")) == (0, "fixed")
