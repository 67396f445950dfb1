"""The bash that runs in the guest, and the lines that tell it to run a command."""

import re
from functools import cache
from pathlib import Path

# A script goes in a variable, where it does not fill the guest's `ps` or match its `pkill -f`.
RUN_SCRIPT = 'eval "$KEELVM_SCRIPT"'

_REDIRECT = '</dev/null >>"$__keelvm_to/4" 2>>"$__keelvm_to/5"'
# The subscript makes errors count lines from the command's first.
_EVAL = '\\builtin eval "${__keelvm_text[LINENO=1,0]}"'
# `&& ((1))` keeps `set -e` from acting on our own commands. Through `builtin`, it still acts on
# those inside `eval`. A redirection on `eval` itself hides that word from `set -x`, but bash
# undoes it before an EXIT trap, whose output is then lost. So it is used only when tracing.
_RUN = (
    f"if [[ $- == *x* ]]; then \\__keelvm_last_status && ((1)); {_EVAL} {_REDIRECT} && ((1)); "
    f"else \\__keelvm_last_status && ((1)); {{ {_EVAL} && ((1)); }} {_REDIRECT}; fi"
)
_ESCAPED = re.compile(rb"[^ -&(-\[\]-~]")
_MAX_INLINE = 3000

_SUBSTITUTION = re.compile(rb"[$<>]\(")
_KEYWORD = (
    rb"(?:case|coproc|do|done|elif|else|esac|fi|for|function|if|in|select|then|time|until|while)"
)
_WORD = rb"""(?:[\w./=:,%+@*~-]|\$\w|'[^']*+'|"(?:[^"`$\\]|\$\w)*+")++"""
_WORDS = rb"(?!%s\b)%s(?: ++%s)*+" % (_KEYWORD, _WORD, _WORD)
# The rest of a substitution that is only words and pipes, and so has no syntax error.
_PLAIN = re.compile(rb" *+%s(?: *+\| *+%s)*+ *+\)" % (_WORDS, _WORDS))


@cache
def script(name: str) -> str:
    return Path(__file__).with_name(f"{name}.bash").read_text()


def request(command: bytes, relay: int, name: str, token: str) -> tuple[bytes, bytes]:
    """The lines for the shell's stdin, and what goes to the relay's if the command is long.

    The lines are shorter than PIPE_BUF, so those of two clients never mix. Bash reads a pipe one
    line at a time, so it does not have the token while the command runs.
    """
    # As `printf %b` takes it. In ASCII, its length does not depend on the locale.
    text = _ESCAPED.sub(lambda match: b"\\x%02x" % match[0][0], command).decode()
    is_long = len(text) > _MAX_INLINE
    given = f"'' {len(text)}" if is_long else f"'{text}'"
    check = any(not _PLAIN.match(command, at.end()) for at in _SUBSTITUTION.finditer(command))
    lines = (
        f"\n\\__keelvm_begin {relay} {name} {check:d} {given} && ((1)); {_RUN}\n"
        f"\n\\__keelvm_end {relay} {name} {token} && ((1))\n"
    )
    return lines.encode(), text.encode() if is_long else b""
