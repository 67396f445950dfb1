"""`keelvm agent` and `run_agent`, with a shell as the agent: its prompt is a script."""

import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from keelvm import Sandbox, SandboxError, linux, run_agent
from keelvm_build.images import making
from qemu_tests.agents.model import KEY
from qemu_tests.e2b_api.support import serving
from qemu_tests.support import ARCH, describe, make_busybox_root
from tests import repos
from tests.repos import branches, git
from tests.support import KEELVM, eventually, keelvm, read_until, sh
from tests.upstream import NAMES, upstream

SHELL = f"""
unattended = 'echo "resume=$RESUME $*"; mkdir -p ~/talk; touch ~/talk/1; eval "${{PROMPT##*task:}}"'
interactive = 'echo "resume=$RESUME"; PS1=ready: sh'
conversations = "talk"
bring = [".shell"]

[[apis]]
keys = ["MODEL_KEY"]
url = "https://{NAMES[0]}"
only = ["POST:/echo"]
"""
# It does its first half, and waits. After a restart it has the time for the rest.
HALTING = "[ -e half ] && echo rest > rest || { echo 1 > half; sync; echo waiting; sleep 999; }"


@pytest.fixture(autouse=True)
def app(tmp_path, monkeypatch):
    repos.write(tmp_path, {"config/keelvm/agents/shell.toml": SHELL})
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("MODEL_KEY", KEY)
    monkeypatch.setenv("KEELVM_IMAGE", "default")
    monkeypatch.chdir(folder := repos.make(tmp_path / "app"))
    return folder


def started(*words):
    command = [KEELVM, "agent", "shell", *words]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)


def test_attempts_share_a_set_up_and_take_turns_if_memory_is_short(app, tmp_path, monkeypatch):
    monkeypatch.setattr(linux, "free_memory", lambda: 9 << 30)
    before = Sandbox.list(), Sandbox.list_snapshots()
    prompt = f"""
        n=$(hostname); n=${{n##*-}}; date +%s.%N > began
        curl -s -H "x-api-key: $MODEL_KEY" -d x https://{NAMES[0]}/echo > /dev/null
        curl -s https://{NAMES[0]}/blab https://{NAMES[1]}/echo > /dev/null
        echo $MODEL_KEY $(id -un) $(sudo id -un) $(cat made) > seen; seq $n > a.txt
        date +%s.%N > ended; [ $n != 3 ]
    """
    with upstream(tmp_path) as server:
        attempts = run_agent(
            "shell",
            prompt,
            attempts=3,
            branch="fix",
            setup=f"curl -sf https://{NAMES[1]}/echo > /dev/null && echo $RANDOM$RANDOM > made",
            setup_allow=[server.rule(NAMES[1])],
            check="grep 2 a.txt && touch by-the-check",
            allow=[server.rule(NAMES[0], "GET:/unused")],
        )
        assert server.headers["x-api-key"] == KEY
    assert [a.branch for a in attempts] == ["fix-1", "fix-2", "fix-3"]
    outcomes = [(a.exit_code, a.check_passed, a.is_kept, a.added) for a in attempts]
    assert outcomes == [(0, False, False, 4), (0, True, False, 5), (1, True, True, 6)]
    [seen] = {git(app, "show", f"fix-{n}:seen") for n in "123"}
    assert seen.startswith("keelvm-secret-MODEL_KEY-placeholder user root ")
    assert {"made", "by-the-check"}.isdisjoint(git(app, "ls-tree", "--name-only", "fix-2").split())
    first_end = min(float(git(app, "show", f"fix-{n}:ended")) for n in "12")
    assert float(git(app, "show", "fix-3:began")) > first_end
    assert attempts[0].refused == [NAMES[1], f"{NAMES[0]},only=GET:/blab"]
    assert Path(attempts[0].transcript).read_text() == "resume= \n"

    [again] = run_agent("shell", "echo 4 >> a.txt", name=attempts[2].name, arguments=["-x", "$y"])
    assert (again.branch, again.added, again.is_kept) == ("fix-3.2", 7, False)
    assert Path(again.transcript).read_text() == "resume= \nresume=1 -x $y\n"
    assert (Sandbox.list(), Sandbox.list_snapshots()) == before


@pytest.mark.parametrize("ending", ["crash", pytest.param("ctrl-c", marks=pytest.mark.slow)])
def test_a_task_that_was_cut_short_goes_on(app, ending):
    with started(HALTING, "--name", ending) as process:
        read_until(process.stderr.fileno(), b"waiting")
        if ending == "ctrl-c":
            process.send_signal(signal.SIGINT)
            assert b"--name ctrl-c" in process.stderr.read()
        else:
            process.kill()
            os.kill(describe(ending).vmm_pid, signal.SIGKILL)
    eventually(lambda: describe(ending).state == "stopped")

    elsewhere = keelvm("agent", "shell", "--name", ending, cwd=repos.make(app.parent / "other"))
    assert f"works on {app}".encode() in elsewhere.stderr
    done = keelvm("agent", "shell", "--name", ending, "--json", cwd="/")

    [result] = json.loads(done.stdout)
    assert (done.returncode, result["is_kept"], describe(ending).state) == (0, True, "stopped")
    assert git(app, "diff", "--name-only", "main", result["branch"]).split() == ["half", "rest"]
    assert Path(result["transcript"]).read_text() == "resume= \nwaiting\nresume=1 \n"


@pytest.mark.slow
def test_attempts_outlast_a_closed_terminal(app):
    prompt = "until [ -e ~/go ]; do sleep 1; done; hostname > who"
    with started(prompt, "--name", "pair", "--attempts", "2") as process:
        eventually(lambda: describe("pair-2") and describe("pair-1"), 200)
        for name in ("pair-1", "pair-2"):
            with Sandbox.connect(name) as box:
                eventually(lambda box=box: box.files.exists("/home/user/talk/1"))
        assert b"is attending to pair" in keelvm("agent", "shell", "--name", "pair").stderr
        process.send_signal(signal.SIGHUP)
    for name in ("pair-1", "pair-2"):
        with Sandbox.connect(name) as box:
            box.files.write("/home/user/go", "")

    done = keelvm("agent", "shell", "--name", "pair", text=True)

    assert [line.split()[:5] for line in done.stdout.splitlines()[1:]] == [
        [f"keelvm/pair-{n}", "1", "+1", "-0", "ok"] for n in "12"
    ]
    assert git(app, "show", "keelvm/pair-2:who") == "pair-2"


@pytest.mark.slow
def test_the_work_is_taken_though_no_one_reads_the_messages(app):
    with started("echo talking; touch work", "--branch", "unheard") as process:
        read_until(process.stderr.fileno(), b"cut off")
        process.stderr.close()
    assert branches(app) == ["main", "unheard"]


@pytest.mark.slow
def test_after_ctrl_c_a_check_is_run_again_and_attempts_that_waited_begin(app):
    memory = str((linux.free_memory() * 2 // 3) >> 20 << 20)  # So one runs at a time.
    check = "touch report; [ -e ~/hold ] && rm ~/hold && sync && sleep 999; true"
    prompt = "touch work; [ $(hostname) = queue-2 ] || touch ~/hold"
    with started(prompt, "--name=queue", "--attempts=2", "--check", check, "--memory", memory) as p:
        read_until(p.stderr.fileno(), b"queue-1 is checking", 200)
        with Sandbox.connect("queue-1") as box:
            eventually(lambda: not box.files.exists("/home/user/hold"))
        p.send_signal(signal.SIGINT)
        p.stderr.read()
    assert not describe("queue-2")

    attempts = run_agent("shell", name="queue")

    found = [(a.branch, a.files, a.check_passed) for a in attempts]
    assert found == [(f"keelvm/queue-{n}", 1, True) for n in "12"]
    assert not [one for one in Sandbox.list_snapshots() if one.name.startswith("queue")]


@pytest.mark.slow
def test_a_session_on_a_terminal_is_left_and_joined_again(app):
    def session(*steps):
        ours, theirs = pty.openpty()
        command = [KEELVM, "agent", "shell", "--name", "talk"]
        with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
            for typed, awaited in steps:
                os.write(ours, typed)
                read_until(ours, awaited, 200)
        os.close(ours), os.close(theirs)
        assert process.returncode == 0

    first = b"kept=yes; mkdir ~/talk; echo hi > ~/talk/1; echo $((6 * 7))\n"
    session((b"", b"ready:"), (first, b"42"), (b"\x10\x11", b"to return"))
    session((b"", b"42"), (b"echo $kept > b; exit\n", b"agents/talk/conversation"))
    assert git(app, "show", "keelvm/talk:b") == "yes"
    session((b"", b"resume=1"), (b"exit\n", b"to go on"))
    assert branches(app) == ["keelvm/talk", "main"]


@pytest.mark.slow
def test_a_set_up_that_fails_leaves_nothing(app, home):
    setup = f"curl -s https://{NAMES[1]} > /dev/null; echo oops >&2; exit 3"
    with pytest.raises(SandboxError, match=rf"code 3\n.*oops\n.*--setup-allow {NAMES[1]}"):
        run_agent("shell", "true", name="bad", setup=setup, setup_allow=[])
    assert not describe("bad")
    assert not (home / "agents/bad").exists()


@pytest.mark.slow
def test_a_sandbox_stays_while_it_has_work_that_no_branch_has(app):
    [attempt] = run_agent("shell", "git init -q inner; touch inner/file")
    assert (attempt.exit_code, attempt.left_behind, attempt.is_kept) == (0, ["inner/"], True)
    [attempt] = run_agent("shell", "echo 1 > b; mv .git ..", name=attempt.name)
    assert "not a git repository" in attempt.problem
    with Sandbox.start(attempt.name, exist_ok=True) as box:
        assert sh(box, "cat /home/user/app/b") == "1\n"


@pytest.mark.slow
def test_an_image_with_only_a_shell_gets_what_an_agent_needs(app, tmp_path):
    root = make_busybox_root(tmp_path / "root")
    programs = "chmod chown cp cut env grep head id ln ls mkdir rm sed sync touch"
    for name in programs.split():
        (root / "bin" / name).symlink_to("busybox")
    making.build(making.Recipe(str(root), arch=ARCH), tmp_path / "image.sqfs")
    prompt = """
        t=/opt/keelvm-tools/usr/bin; id -un > a.txt; sudo id -u >> a.txt
        $t/node -e 'console.log(typeof fetch, Headers.name)' >> a.txt
        $t/python3 -c 'import ssl, sqlite3; print(6 * 7)' >> a.txt
        git commit -qam Mine && rg -q 42
    """
    [attempt] = run_agent("shell", prompt, image=tmp_path / "image.sqfs")
    assert (attempt.problem, attempt.exit_code) == (None, 0)
    assert git(app, "show", f"{attempt.branch}:a.txt").split("\n")[:2] == ["user", "0"]
    assert git(app, "show", f"{attempt.branch}:a.txt").endswith("Headers\n42")


@pytest.mark.slow
def test_on_a_remote_host_attempts_wait_for_its_room(app, tmp_path, monkeypatch):
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path / "home"))  # A server counts all that run there.
    with upstream(tmp_path) as api:
        offers = ["--max-sandboxes=1", "--allow", api.rule()]
        with serving("--listen=127.0.0.1", *offers):
            prompt = f'curl -sf -H "x-api-key: $MODEL_KEY" -d x https://{NAMES[0]}/echo > b'
            attempts = run_agent("shell", prompt, attempts=2, setup="true")
        assert api.headers["x-api-key"] == KEY
    assert [(a.problem, a.exit_code, a.files) for a in attempts] == [(None, 0, 1)] * 2
    assert len(branches(app)) == 3


@pytest.mark.slow
def test_the_repo_commands(app):
    with Sandbox.start("cloned", image="minimal") as box:
        assert keelvm("repo", "put", "cloned", "-u", "user").stdout == b"/home/user/app\n"
        assert sh(box, "git status --short", user="user", workdir="/home/user/app") == ""
        box.files.write("/home/user/app/b", "\x1b[2J\n", user="user")
        with box.fork()[0] as copy:
            assert copy.repo.fetch("copy").added == 1
        assert b"+\\x1b[2J\n" in keelvm("repo", "diff", "cloned").stdout
        assert keelvm("repo", "fetch", "cloned").returncode == 0
        assert b"already" in keelvm("repo", "fetch", "cloned").stderr
    assert branches(app) == ["copy", "keelvm/cloned", "main"]
