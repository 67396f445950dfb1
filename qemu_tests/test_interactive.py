"""The shell, ssh and the pytest plugin in real VMs, on the default image."""

import os
import socket
import subprocess

import pytest

from keelvm import Sandbox
from qemu_tests.support import sandbox_folders
from tests.services import test_shell
from tests.services.test_shell import is_running, run_until_timed_out, said
from tests.support import eventually, keelvm, sh
from tests.test_pytest_plugin import run_pytest
from tests.test_ssh import client, make_tree, tree

pytestmark = pytest.mark.slow

HOST = "Dev.keelvm"


@pytest.fixture(scope="module")
def box():
    with Sandbox.start("Dev", image="default") as box:
        yield box
        box.remove()


@pytest.fixture(scope="module")
def options(box, tmp_path_factory):
    file = tmp_path_factory.mktemp("ssh") / "config"
    file.write_bytes(keelvm("ssh-config", check=True).stdout)
    return file


def test_the_guests_bash_outlives_odd_commands(box):
    with box.shell() as shell:
        test_shell.test_the_shell_outlives_what_a_command_may_do_to_it(shell)


def test_a_users_timeout_ends_what_ran_under_sudo_or_left_its_session(box):
    with box.shell(user="user") as shell:
        server = shell.run("kept=yes; sleep 600 & echo $!").stdout
        command = "sudo setsid -f sh -c 'echo $$; exec sleep 600'; while :; do :; done"
        result = run_until_timed_out(shell, command, (2, 10, 50))
        assert (is_running(box, result.stdout), is_running(box, server)) == (False, True)
        command = "pkill cat; sleep 0.2; f() { false; return; }; f; echo $? $kept $USER"
        assert said(shell, command) == ("1 yes user\n", "", 0)
        assert shell.run("pkill bash; sleep 600").shell_ended
        assert said(shell, "echo $kept $USER")[0] == "user\n"


def test_a_shell_survives_a_pause_a_fork_and_a_restore(sandbox):
    with sandbox.shell() as private, sandbox.shell("agent", user="user:users") as shell:
        private.run("v=private")
        shell.run("cd /tmp; v=1")
        sandbox.pause()
        sandbox.resume()
        assert said(private, "echo $v")[0] == "private\n"
        snapshot = sandbox.snapshot()
        assert said(shell, "echo $((v++))")[0] == "1\n"
        [copy] = sandbox.fork()
        with copy, copy.shell("agent") as joined:
            assert said(joined, "echo $v $PWD $(id -gn); v=9")[0] == "2 /tmp users\n"
        assert said(shell, "echo $v")[0] == "2\n"
        sandbox.restore(snapshot)
        assert said(shell, "echo $v")[0] == "1\n"
    Sandbox.remove_snapshot(snapshot)


def test_ssh_runs_jobs_as_any_user(box, options):
    command = "env | sort; echo e >&2; exit 3"
    done, job = client(options, "ssh", HOST, command), box.run(command)
    assert (done.stdout, done.stderr, done.returncode) == (job.stdout, b"e\n", 3)
    login = client(options, "ssh", "-tt", f"user@{HOST}", input=b"echo is $USER $(tty); exit\n")
    assert b"is user /dev/pts/" in login.stdout
    missing = client(options, "ssh", f"nobody2@{HOST}", "true")
    assert (missing.returncode, b"nobody2" in missing.stderr) == (255, True)


def test_scp_sftp_and_rsync_copy_files(box, options, tmp_path):
    source = make_tree(tmp_path / "source", 1 << 20)
    client(options, "scp", "-rp", source, f"user@{HOST}:~/tree", check=True)
    assert sh(box, "stat -c %U /home/user/tree/big") == "user\n"
    rsync = ["rsync", "-a", "-e", f"ssh -F {options}", f"user@{HOST}:tree/", tmp_path / "back"]
    subprocess.run(rsync, check=True)
    assert tree(tmp_path / "back") == tree(source)
    batch = "pwd\nget tree/big\n-get /etc/shadow\n-put big /etc/big\n"
    done = client(options, "sftp", "-b-", f"user@{HOST}", input=batch, text=True, cwd=tmp_path)
    assert "Remote working directory: /home/user\n" in done.stdout
    assert done.stderr.count("Permission denied") == 2
    assert (tmp_path / "big").read_bytes() == (source / "big").read_bytes()


def test_git_clones(box, options, tmp_path):
    commit = "git -c user.name=a -c user.email=a@example.com commit -qm a"
    sh(box, f"git init -q /repo; cd /repo; echo hello > a; git add a; {commit}")
    env = os.environ | {"GIT_SSH_COMMAND": f"ssh -F {options}"}
    subprocess.run(["git", "clone", "-q", f"{HOST}:/repo", tmp_path / "clone"], env=env, check=True)
    assert (tmp_path / "clone/a").read_text() == "hello\n"


def test_a_port_is_forwarded(box, options, sockets):
    serve = "s = socket.create_server(('127.0.0.1', 8000)); print(); s.accept()[0].send(b'hello')"
    next(box.spawn(["python3", "-uSc", f"import socket; {serve}"]).lines())
    command = ["ssh", "-F", options, "-N", "-L", f"{sockets}/in:localhost:8000", HOST]
    with subprocess.Popen(command) as ssh, socket.socket(socket.AF_UNIX) as sock:
        try:
            eventually(lambda: sock.connect_ex(f"{sockets}/in") == 0)
            assert sock.recv(100, socket.MSG_WAITALL) == b"hello"
        finally:
            ssh.terminate()


def test_each_test_gets_a_new_sandbox_and_a_failure_shows_its_console(tmp_path):
    source = """
import pytest

pytestmark = pytest.mark.sandbox(privileged=True)

def test_fails(sandbox):
    sandbox.run("touch /left; echo last $((6 * 7)) words > /dev/console", check=True)
    assert False

def test_passes(sandbox):
    assert not sandbox.files.exists("/left")
"""
    before = sandbox_folders()
    output = run_pytest(tmp_path, source).stdout
    assert "1 failed, 1 passed" in output
    assert "last 42 words" in output.partition("Console of the sandbox")[2]
    assert sandbox_folders() == before
