"""Random commands in `guest.shell()`, against the same ones in a plain bash."""

import itertools
import os
import re
import shlex

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from vsock_rpc.client.shell.relay import End, UntilEnd

EXAMPLES = int(os.environ.get("SHELL_EXAMPLES", 30))

# No word is a program's name or a path, so a command touches nothing outside its folder.
words = st.sampled_from(["a", "é", "'b  c'", '"$v"', "$v", "$?", "\\\n", "$'\\xff\\n'", "*", "!x"])
text = st.text(st.characters(codec="utf-8", exclude_characters="\0\1\177"), max_size=12)
simple = st.one_of(
    st.lists(words, max_size=3).map(lambda some: " ".join(["echo", *some])),
    st.binary(max_size=12).map(lambda data: "printf '" + "".join(f"\\{b:03o}" for b in data) + "'"),
    text.map(lambda value: f"v={shlex.quote(value)}"),
    text.map(lambda body: f"cat <<'END'\n{body}\nEND\n:"),
    st.integers(0, 255).map(lambda code: f"(exit {code})"),
    st.sampled_from(
        [
            *["true", "false", "missing", "cat", "read v", "f", "pwd | tail -c 3", "seq 20000"],
            *["mkdir -p d; cd d", "echo x >> file", "cat file", "export v", "printenv v"],
            *["unset v", "v+=x", "set -- 1 2", "shift", "echo $#", "declare -p v", "IFS=a"],
            *["set -e", "set +e", "set -u", "set -o pipefail", "set -f", "set -a", "exit 4"],
            *["echo a >/dev/stderr", "echo $((1/0))", "printf '\\377 finished 0 0 0\\n'"],
        ]
    ),
)
commands = st.recursive(
    simple,
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from(["; ", "\n", " && ", " || "]), inner).map("".join),
        st.tuples(
            st.sampled_from(
                [
                    *["{ %s\n} >&2", "{ %s\n} 2>&1", "( %s\n)", "f() { %s\n} ", "{ %s\n} | cat"],
                    *['echo "$( %s\n)"', "for v in 1 2; do %s\ndone", "if %s\nthen echo y; fi"],
                ]
            ),
            inner,
        )
        .filter(lambda pair: not (pair[0].startswith("f()") and re.search(r"\bf\b", pair[1])))
        .map(lambda pair: pair[0] % pair[1]),
    ),
    max_leaves=4,
)
endings = st.sampled_from(
    [""] * 24
    + ["\n", " #", " '", ' "', " `", " $(", " $(fi)", " ${", " \\", " |", " )", "\ncat <<E\nopen"]
    + ["\n[[ a", "\ncase a in", "\n((1", "\nfor v in", "\n{"]
)


def is_refused(guest, command):
    """Bad syntax around a substitution can crash bash, so the shell runs none of such a command."""
    return re.search(r"[$<>]\(", command) and guest.run(["bash", "-nc", command]).exit_code


def plain_bash(guest, folder, script):
    """Each command's stdout, stderr and status, from one bash that sources them as files.

    It stops at the command that ends that bash.
    """
    lines = [f"mkdir {folder}/plain; cd {folder}/plain", "status() { return $1; }", "last=0"]
    for n, command in enumerate(script):
        if is_refused(guest, command):
            command = "printf refused >&2; (exit 2) && :"
        lines += [
            f"printf %s {shlex.quote(command)} > {folder}/{n}",
            f"printf '\\0next\\0'; printf '\\0next\\0' >&2; status $last && :; "
            f"{{ builtin . {folder}/{n} && :; }} </dev/null\n",
            "last=$?; printf '\\0status%s' \"$last\"",
        ]
    done = guest.run(["bash"], input="\n".join(lines))
    results = []
    streams = (stream.split(b"\0next\0")[1:] for stream in (done.stdout, done.stderr))
    for stdout, stderr in zip(*streams, strict=True):
        stdout, finished, status = stdout.partition(b"\0status")
        results.append((stdout, stderr, int(status) if finished else done.exit_code, not finished))
    return results


def without_places(result, folder):
    """Bash begins a message with the name of what it is reading, which differs."""
    place = re.compile(
        rb"(?:%s/\d+|bash|main)(?:: eval|: command substitution)*: " % folder.encode()
    )
    stdout, stderr, *rest = result
    return place.sub(b"", stdout), place.sub(b"", stderr), *rest


def test_commands_do_what_they_do_in_plain_bash(guest, work):
    numbers = itertools.count()

    @settings(
        max_examples=EXAMPLES,
        deadline=None,
        derandomize=True,
        phases=[Phase.generate],  # Shrinking would take minutes.
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(st.tuples(commands, endings).map("".join), min_size=3, max_size=8))
    def check(script):
        folder = f"{work}/{next(numbers)}"
        guest.files.mkdir(f"{folder}/again")
        expected = plain_bash(guest, folder, script)
        with guest.shell(workdir=f"{folder}/again") as shell:
            for command, wanted in zip(script, expected, strict=False):
                got = shell.run(command, timeout=20)
                result = got.stdout, got.stderr, got.exit_code, got.shell_ended
                if wanted[1] == b"refused" and re.search(b"syntax|unexpected", got.stderr):
                    result = got.stdout, b"refused", got.exit_code, got.shell_ended
                assert without_places(result, folder) == without_places(wanted, folder), command

    check()


@given(
    st.lists(st.sampled_from([b"\xff", b"\xffto", b"\xfftoke", b"ken", b"x", b"\n"])).map(b"".join),
    st.lists(st.integers(1, 9), min_size=1),
)
def test_the_end_is_found_wherever_the_output_is_cut(output, sizes):
    output = output.replace(b"\xfftoken", b"x")  # With nothing there, its sides could make one.
    stream, data, seen = UntilEnd("token"), output + b"\xfftoken finished 3 0 250\nlater", b""
    for size in itertools.cycle(sizes):
        seen, data = seen + stream.feed(data[:size]), data[size:]
        if not data:
            break
    assert (seen, stream.end) == (output, End(3, left_writers=False, cpu_time=2.5))
