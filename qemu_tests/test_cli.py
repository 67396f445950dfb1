"""The command line, on the shared VM."""

import fcntl
import io
import json
import os
import re
import signal
import socket
import struct
import subprocess
import tarfile
import termios
from contextlib import contextmanager

import pytest

from keelvm.login import LOGIN_BASH, LOGIN_SHELL
from tests.services.test_tunnels import ask, start_reverser
from tests.support import KEELVM, eventually, keelvm, noise, read_until

pytestmark = pytest.mark.usefixtures("shared")


@contextmanager
def running(*args, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    with subprocess.Popen([KEELVM, *args], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def on_a_terminal(*args):
    master, slave = os.openpty()
    termios.tcsetwinsize(master, (30, 100))
    modes = termios.tcgetattr(slave)
    command = ["setsid", "--ctty", KEELVM, *args]
    env = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave, env=env) as process:
        try:
            yield process, master
            assert termios.tcgetattr(slave) == modes
        finally:
            process.kill()
            os.close(master)
            os.close(slave)


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        (["sh", "-c", "exit 7"], 7, b""),
        (["--", "sh", "-c", "kill -9 $$"], 137, b""),
        (["--timeout", "500ms", "sleep", "300"], 124, b""),
        (["no-such-program"], 127, b"no-such-program: No such file"),
        (["/etc/passwd"], 126, b"Permission denied"),
        (["-w", "/none", "true"], 125, b"/none: cannot be the workdir"),
        (["-u", "nobody-here", "true"], 125, b"no user 'nobody-here'"),
        (["--max-memory", "lots", "true"], 125, b"not a size"),
        (["--max-memory", "32M", "tail", "/dev/zero"], 137, b"too much memory"),
    ],
)
def test_exit_codes(args, code, message):
    done = keelvm("exec", "shared", *args)
    assert (done.returncode, done.stdout) == (code, b"")
    assert message in done.stderr if message else not done.stderr


def test_options_go_before_or_after_the_name_and_not_into_the_command(tmp_path):
    (tmp_path / "env").write_bytes(b'\xef\xbb\xbfA="1 1"\r\nB=file\r\n')
    script = 'echo "$A $B $C $USER $0 $1"; echo e >&2'
    args = ["-u", "user", "shared", "--env-file", tmp_path / "env", "-e", "B=2", "-e", "C"]
    done = keelvm("exec", *args, "sh", "-c", script, "-t", "--", env={**os.environ, "C": "3"})
    assert (done.stdout, done.stderr) == (b"1 1 2 3 user -t --\n", b"e\n")


def test_a_pipe_is_binary_clean(work):
    archive, data = io.BytesIO(), noise(3 << 20)
    with tarfile.open(fileobj=archive, mode="w") as tar:
        member = tarfile.TarInfo("f")
        member.size = len(data)
        tar.addfile(member, io.BytesIO(data))
    done = keelvm("exec", "-i", "shared", "-w", work, "--", "tar", "x", input=archive.getvalue())
    assert done.returncode == 0
    assert keelvm("exec", "shared", "cat", f"{work}/f").stdout == data


@pytest.mark.parametrize("how", ["reader leaves", signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_exec_ends_quietly_and_kills_its_job(guest, how):
    with running("exec", "shared", "yes", "interrupted") as process:
        process.stdout.read(1)
        if how == "reader leaves":
            process.stdout.close()
        else:
            process.send_signal(how)
        assert process.wait(60) == 128 + (signal.SIGPIPE if how == "reader leaves" else how)
        assert process.stderr.read() == b""
    assert guest.run(["pgrep", "-fx", "yes interrupted"]).stdout == b""


def test_a_detached_job_from_start_to_kill():
    script = "echo one; read line; echo got $line; sleep 300"
    job = keelvm("exec", "-di", "shared", "sh", "-c", script).stdout.decode().strip()
    eventually(lambda: keelvm("logs", "shared", job[:8]).stdout == b"one\n")
    assert re.search(rf"{job} .* running .*echo one", keelvm("ps", "shared").stdout.decode())
    with running("attach", "shared", job, stdin=subprocess.PIPE) as attached:
        attached.stdin.write(b"two\n")
        attached.stdin.flush()
        assert read_until(attached.stdout.fileno(), b"got two\n") == b"one\ngot two\n"
        assert keelvm("kill", "shared", job).returncode == 0
        assert attached.wait(60) == 143
    assert keelvm("logs", "-f", "shared", job).stdout == b"one\ngot two\n"
    [listed] = [j for j in json.loads(keelvm("ps", "shared", "--json").stdout) if j["id"] == job]
    assert (listed["outcome"]["signal"], listed["pids"]) == (15, [])
    assert b"no job 'zz'" in keelvm("kill", "shared", "zz").stderr


def test_a_shell_feels_like_ssh():
    def type_(keys, then):
        os.write(master, keys)
        return read_until(master, then)

    with on_a_terminal("shell", "shared", "-u", "user") as (process, master):
        read_until(master, b"user@shared:~$ ")
        type_(b"stty size\r", b"30 100")
        type_(b"echo up$?; exec 3>&1; sleep 300\r", b"up0")
        eventually(lambda: keelvm("exec", "shared", "pgrep", "-u", "user", "-x", "sleep").stdout)
        type_(b"\x1a", b"Stopped")
        type_(b"fg\r", b"sleep 300")
        eventually(
            lambda: keelvm("exec", "shared", "pgrep", "-u", "user", "-r", "S", "-x", "sleep").stdout
        )
        type_(b"\x03", b"$ ")
        type_(
            b"echo code $?; until [ \"$(stty size)\" = '40 120' ]; do :; done; echo re''sized\r",
            b"code 130",
        )
        fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
        read_until(master, b"resized")
        job = re.search(rb"attach shared (\w+)", type_(b"\x10\x11", b"attach shared"))[1].decode()
        assert process.wait(60) == 0
    with on_a_terminal("attach", "shared", job) as (process, master):
        read_until(master, b"resized")
        os.write(master, b"exit 3\r")
        assert process.wait(60) == 3


def test_a_login_shell_has_the_images_path_behind_what_its_profile_adds(guest, work):
    guest.files.write(f"{work}/.profile", "PATH=/conda/envs/one/bin:$PATH")
    env = {"HOME": work, "SHELL": "/bin/bash", "PATH": "/conda/bin:/usr/bin:/bin"}
    shell = guest.run(LOGIN_SHELL, env=env, input="echo $PATH", text=True)
    command = guest.run([*LOGIN_BASH, "echo $PATH"], env=env, text=True)
    for done in (shell, command):
        assert done.stdout.startswith("/conda/envs/one/bin:/conda/bin:/usr/local/sbin:")


def test_the_terminal_and_its_screen_are_restored_after_a_signal():
    script = r"printf '\033[?1049hup'; sleep 300"
    with on_a_terminal("exec", "-it", "shared", "sh", "-c", script) as (process, master):
        read_until(master, b"up")
        process.terminate()
        assert process.wait(60) == 143
        read_until(master, b"\x1b[?1049l")


def test_cp_both_ways_with_progress_only_on_a_terminal(work, tmp_path):
    (tmp_path / "a:b").write_bytes(noise(1 << 20))
    done = keelvm("cp", "./a:b", f"shared:{work}", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    with on_a_terminal("cp", f"shared:{work}", str(tmp_path / "back")) as (process, master):
        read_until(master, b"1 MiB")
        assert process.wait(60) == 0
    assert (tmp_path / "back/a:b").read_bytes() == noise(1 << 20)
    assert (
        keelvm("cp", "shared:/none", tmp_path).stderr
        == b"keelvm: /none: No such file or directory\n"
    )


def test_forward_in_both_directions(guest):
    port = start_reverser(guest, "python3")
    with socket.create_server(("127.0.0.1", 0)) as server:
        back = f"7000:127.0.0.1:{server.getsockname()[1]}"
        with running("forward", "shared", "-L", f"0:{port}", "-R", back) as process:
            said = read_until(process.stderr.fileno(), b"port 7000")
            assert ask(int(re.search(rb"127.0.0.1:(\d+) leads", said)[1]), b"abc") == b"cba"
            guest.run("echo hello > /dev/tcp/127.0.0.1/7000", check=True)
            with server.accept()[0] as peer:
                assert peer.recv(99) == b"hello\n"


def test_a_running_sandbox_is_neither_started_again_nor_removed():
    for command in ("start", "rm"):
        done = keelvm(command, "shared")
        assert done.returncode == 1
        assert b"running" in done.stderr
    assert re.search(rb"shared +running +1 +1 GiB +tools", keelvm("ls").stdout)
    assert keelvm("exec", "nothing-here", "true").returncode == 125


def test_doctor_finds_this_machine_fit():
    done = keelvm("doctor", "--json")
    assert (done.returncode, json.loads(done.stdout)["QEMU"]["status"]) == (0, "ok")
