"""`guest.shell()`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import vsock_rpc
from tests.support import Raw, eventually, noise, seq, sh
from vsock_rpc import CommandFailed, Conflict, GuestError, InvalidArgument, Unsupported


@pytest.fixture
def shell(guest, work):
    with guest.shell(workdir=work) as shell:
        yield shell


@pytest.fixture
def name(guest, work):
    """An id for a shell that is killed afterwards."""
    name = "".join(filter(str.isalnum, work))[-40:]
    yield name
    with guest.shell(name) as shell:
        shell.kill()


def said(shell, command, **options):
    result = shell.run(command, text=True, **options)
    return result.stdout, result.stderr, result.exit_code


def is_running(guest, pid):
    stat = guest.run(["cat", f"/proc/{int(pid)}/stat"]).stdout
    return bool(stat) and b") Z " not in stat


def test_the_folder_variables_functions_and_status_last(shell, work):
    shell.run("mkdir -p env/bin; printf '#!/bin/sh\\necho tool\\n' > env/bin/t; chmod +x env/bin/t")
    shell.run('echo "export PATH=$PWD/env/bin:\\$PATH" > env/activate; . env/activate')
    shell.run("cd env; plain=1; declare -A map=([k]=v); f() { echo in f $1; }; umask 077; (exit 7)")
    assert said(shell, "echo $? $PWD $plain ${map[k]}; f x; t; umask; echo no >&2; false") == (
        f"7 {work}/env 1 v\nin f x\ntool\n0077\n",
        "no\n",
        1,
    )
    assert said(shell, "\nmissing")[1:] == ("bash: line 2: missing: command not found\n", 127)


def test_output_is_exact_however_slowly_it_is_read(guest, work, name):
    data = noise(5 << 20)  # More than the guest keeps of a job that has no owner.
    guest.files.write(f"{work}/data", data)
    pieces = []

    def on_stdout(piece):
        if not pieces:
            guest.run(["sleep", "0.3"])
        pieces.append(piece)

    with guest.shell(name, workdir=work) as shell:
        result = shell.run("cat data; printf 'a\\377' >&2", on_stdout=on_stdout)
        assert (result.stdout, result.stderr, result.missed) == (data, b"a\xff", 0)
        assert b"".join(pieces) == data
        short = shell.run("printf 0123456789", max_output=4)
        assert (short.stdout, short.truncated) == (b"0189", 6)


def test_callbacks_get_text_while_the_command_runs(guest, shell, work):
    def on_stdout(text):
        seen.append(text)
        guest.files.write(f"{work}/seen", "")

    seen, errors = [], []
    command = "printf 'é\\303'; until [ -e seen ]; do sleep 0.01; done; printf '\\251'; echo e >&2"
    shell.run(command, text=True, on_stdout=on_stdout, on_stderr=errors.append)
    assert (seen, errors) == (["é", "é"], ["e\n"])


def test_a_long_command_with_every_byte_arrives(guest, shell, work):
    body = bytes(range(2, 127)) + bytes(range(128, 256)) + b"\n"
    shell.run(b"cat > copy <<'END'\n" + body * 600 + b"END", check=True)
    assert guest.files.read(f"{work}/copy") == body * 600


def test_a_command_cannot_end_itself_early_by_what_it_prints(guest, shell, work):
    earlier = b"".join(chunk.data for chunk in guest.logs(shell.run("true").job))
    assert b"finished 0" in earlier
    guest.files.write(f"{work}/earlier", earlier)
    spill = "cat earlier /proc/$$/environ /proc/$PPID/environ; set; history; declare -p"
    result = shell.run(f"{{ {spill}; }} | tee /dev/stderr; echo last; (exit 9)")
    assert (result.exit_code, result.stdout) == (9, result.stderr + b"last\n")
    assert result.stdout.startswith(earlier)


def test_the_shell_outlives_what_a_command_may_do_to_it(shell):
    shell.run("kept=yes")
    for command in [
        "echo 'open",
        "echo $(open",
        "echo $(fi)",
        "echo " + '"$(echo ' * 12 + ')"' * 12,  # This finds a heap that the last two corrupted.
        "if true; then",
        "fi",
        "cat <<END\nopen",
        "cat; read line",
        "exec </dev/zero >/dev/null 2>&1",
        "exec 0<&- 1>&- 2>&- 3>&- 4>&- 5>&-",
        "shift 1 2",
        "return; break; continue",
        "trap - URG PIPE; kill -URG $$",
        "unset -f $(compgen -A function)",
        "set -aCfu; IFS=0123456789/; PATH=; shopt -s expand_aliases nullglob failglob",
        "alias builtin=no eval=no read=no; printf() { :; }; eval() { :; }; trap() { :; }",
        "set -o posix -o pipefail -eE",
    ]:
        assert not shell.run(command, timeout=60).shell_ended, command
        assert said(shell, "echo $kept; echo e >&2") == ("yes\n", "e\n", 0), command


def test_tracing_shows_only_the_command(shell):
    shell.run("set -x")
    assert said(shell, "echo a") == ("a\n", "++ echo a\n", 0)
    shell.run("set +x -v")
    assert said(shell, "echo a") == ("a\n", "echo a\n", 0)


@pytest.mark.parametrize(
    ("command", "stdout", "code"),
    [
        ("echo a; exit 3; echo b", "a\n", 3),
        ("trap 'echo bye' EXIT; set -e; false; echo b", "bye\n", 1),
        ("exec echo a", "a\n", 0),
        ("echo a; kill -KILL $$", "a\n", 137),
        ("echo a; kill -KILL $PPID $$", "a\n", 137),
    ],
)
def test_after_its_end_the_next_command_gets_a_new_shell(guest, work, command, stdout, code):
    with guest.shell(workdir=work, env={"GIVEN": "1"}) as shell:
        assert not shell.run("cd /; gone=1 GIVEN=2").shell_ended
        result = shell.run(command, text=True)
        assert (result.stdout, result.exit_code, result.shell_ended) == (stdout, code, True)
        result = shell.run("echo $? $PWD $GIVEN $gone", text=True)
        assert (result.stdout, result.shell_ended) == (f"0 {work} 1\n", False)


def test_set_e_spares_what_it_spares_in_bash(shell):
    for command in ["set -e; false && true", "! true"]:
        result = shell.run(command)
        assert (result.exit_code, result.shell_ended) == (1, False)


def test_a_server_runs_on_and_its_output_stays_out_of_later_results(guest, shell, work):
    server = "until [ -e go ]; do sleep 0.01; done; seq 700000; touch done; exec sleep 600"
    started = shell.run(f"({server}) & echo $!")
    assert said(shell, "touch go; until [ -e done ]; do sleep 0.01; done") == ("", "", 0)
    eventually(lambda: b"".join(c.data for c in guest.logs(started.job)).endswith(b"\n700000\n"))
    assert is_running(guest, started.stdout)
    shell.close()
    assert not is_running(guest, started.stdout)
    eventually(lambda: not guest.attach(started.job).info().pids)
    with pytest.raises(GuestError, match="the shell is closed"):
        shell.run("true")


def test_commands_that_leave_nothing_behind_start_no_job(guest, shell):
    assert len({shell.run(command).job for command in ["true", "ls | cat", "cd /"] * 2}) < 6


def run_until_timed_out(shell, command, timeouts=(0.2, 1, 5, 25)):
    """Time out only once `command` is under way, which it shows by printing."""
    for timeout in timeouts:
        if (result := shell.run(command, timeout=timeout, text=True)).stdout:
            break
    assert (result.outcome, result.exit_code) == ("timed_out", 124)
    return result


def test_a_timeout_ends_the_command_and_nothing_else(guest, shell):
    server = shell.run("kept=yes; set -e; sleep 600 & echo $!").stdout
    for command in [
        "echo a; sleep 600; echo b",
        "f() { local kept=no; echo a; while :; do eval :; done; }; f; echo b\necho c",
        "echo a; wait; echo b",
        "mkfifo -m 600 p$((++n)); echo a; read line < p$n; echo b",
    ]:
        result = run_until_timed_out(shell, command)
        assert (result.stdout, result.shell_ended) == ("a\n", False), command
        assert said(shell, "echo $? $kept") == ("124 yes\n", "", 0)
    assert is_running(guest, server)
    assert said(shell, "f() { (exit 5); return; }; f || echo $?")[0] == "5\n"


@pytest.mark.slow
def test_a_timeout_ends_children_that_are_orphans_or_ignore_term(guest, shell):
    command = "echo $( (trap '' TERM; exec sleep 600 >&-) & echo $!; sleep 600 >&- & echo $!); cat"
    pids = run_until_timed_out(shell, f"{command} <(sleep 600)").stdout.split()
    assert [is_running(guest, pid) for pid in pids] == [False, False]


@pytest.mark.slow
def test_a_shell_that_cannot_be_interrupted_is_replaced(shell):
    assert run_until_timed_out(shell, "gone=1; echo a; exec sleep 600").shell_ended
    assert said(shell, "echo $gone") == ("\n", "", 0)


@pytest.mark.slow
def test_a_timeout_also_ends_a_shell_that_is_too_broken_to_answer(shell):
    assert run_until_timed_out(shell, "echo a; set -n").shell_ended
    assert said(shell, "echo b") == ("b\n", "", 0)


def test_a_slow_callback_does_not_time_out_a_command_that_is_over(guest, shell):
    for timeout in (0.3, 2, 10):

        def dawdle(_, timeout=timeout):
            guest.run(["sleep", str(timeout + 0.2)])

        if (result := shell.run("echo a", timeout=timeout, on_stdout=dawdle)).stdout:
            break
    assert (result.outcome, result.exit_code) == ("exited", 0)


def test_an_exception_in_a_callback_ends_the_command(guest, shell):
    def fail(pid):
        raise KeyError(pid)

    with pytest.raises(KeyError) as raised:
        shell.run("kept=yes; sleep 600 & echo $!; wait; kept=no", on_stdout=fail)
    assert not is_running(guest, raised.value.args[0])
    assert said(shell, "echo $kept") == ("yes\n", "", 0)


async def test_a_cancel_ends_the_command_and_tasks_take_turns(address, work):
    async with vsock_rpc.connect_async(address) as guest, guest.shell(workdir=work) as shell:
        with trio.CancelScope() as scope:
            await shell.run("n=1; echo a; sleep 600; n=9", on_stdout=lambda _: scope.cancel())
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(shell.run, "((n++))")
        assert (await shell.run("echo $n")).stdout == b"4\n"


def test_clients_join_by_id_and_take_turns(address, guest, work, name):
    with vsock_rpc.connect(address) as first, first.shell(name, workdir=work) as shell:
        shell.run("count=0")

    def count(_):
        with vsock_rpc.connect(address) as other, other.shell(name) as shell:
            return [int(shell.run("echo $((++count))").stdout) for _ in range(10)]

    with ThreadPoolExecutor(3) as pool:
        counts = [n for some in pool.map(count, range(3)) for n in some]
    assert sorted(counts) == list(range(1, 31))
    with pytest.raises(Conflict, match="other options"):
        guest.shell(name, workdir="/")
    with guest.shell(name, workdir=work) as one, guest.shell(name) as two:
        assert said(one, "echo $count")[0] == "30\n"
        two.kill()
        assert said(one, "echo $count; count=new")[0] == "\n"
        assert said(two, "echo $count")[0] == "new\n"


def test_a_command_that_times_out_while_it_waits_never_runs(guest, work, name):
    with guest.shell(name, workdir=work) as one, guest.shell(name) as two:
        began = threading.Event()
        busy = "echo a; until [ -e go ]; do sleep 0.01; done"
        with ThreadPoolExecutor() as pool:
            first = pool.submit(one.run, busy, on_stdout=lambda _: began.set())
            assert began.wait(60)
            outcomes = [two.run("ran=1" + " " * n, timeout=0.05).outcome for n in (0, 100_000)]
            guest.files.write(f"{work}/go", "")
            assert first.result().exit_code == 0
        assert outcomes == ["timed_out"] * 2
        assert said(two, "echo $ran") == ("\n", "", 0)


def test_the_command_of_a_client_that_has_gone_does_not_block_the_shell(address, guest, name):
    pids = []
    with ThreadPoolExecutor() as pool, vsock_rpc.connect(address) as other:
        command = "kept=yes; sleep 600 & echo $!; wait; kept=no"
        running = pool.submit(other.shell(name).run, command, on_stdout=pids.append)
        eventually(lambda: pids)
        other._inner._link.closed = True  # So that it cannot tidy up.
        with Raw(address) as raw:
            raw.call(method="leave", owner=other._inner._link.owner)
        assert isinstance(running.exception(), GuestError)
        other._inner._link.closed = False
    with guest.shell(name) as shell:
        assert said(shell, "echo $kept") == ("yes\n", "", 0)
    eventually(lambda: not is_running(guest, pids[0]))


def test_commands_run_once_over_connections_that_are_cut(cutter, shaky, work):
    with shaky.shell(workdir=work) as shell:
        cutter.budget = lambda rng: rng.randrange(1500 if rng.random() < 0.7 else 100_000)
        for count in range(1, 16):
            cutter.cut_all()
            result = shell.run("echo $((++count)) >&2; seq 20000")
            assert (result.stdout, result.stderr) == (seq(20000), b"%d\n" % count)
    assert cutter.cuts > 5


def test_the_environment_is_that_of_a_job(guest, work):
    guest.files.write(f"{work}/rc", "echo noise; FROM_RC=1\n")
    for env in [{"A": "b"}, {"BASH_ENV": f"{work}/rc"}]:
        command = "env | grep -v '^_=' | sort; echo $FROM_RC; ls /proc/self/fd"
        with guest.shell(env=env) as shell:
            plain = sh(guest, f"{command}; true", env=env).removeprefix("noise\n")
            assert said(shell, command)[0] == plain


def test_bad_arguments_are_refused_and_the_shell_goes_on(guest, shell, work):
    for options in [{"command": "a\0"}, {"timeout": -1}, {"max_output": -1}]:
        with pytest.raises(InvalidArgument):
            shell.run(**{"command": "true", **options})
    with pytest.raises(TypeError, match="is a string"):
        shell.run(["ls"])
    with pytest.raises(CommandFailed, match="code 2: why"):
        shell.run("echo why >&2; (exit 2)", check=True)
    with pytest.raises(InvalidArgument, match="a shell's id is"):
        guest.shell("a b")
    with pytest.raises(FileNotFoundError):
        guest.shell(workdir=f"{work}/missing")
    guest.files.symlink("/bin/dash", f"{work}/bash")
    with pytest.raises(Unsupported, match="needs bash"):
        guest.shell(env={"PATH": work})
