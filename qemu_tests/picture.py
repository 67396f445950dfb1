"""`make picture`: run these commands, and draw them with their output for the README."""

import subprocess
import tempfile
from html import escape

from qemu_tests import manual

COMMANDS = [
    "keelvm start dev",
    "keelvm exec dev -- ps -o pid,rss,args 1",
    "keelvm exec dev -- sh -c 'echo draft > note'",
    "keelvm exec dev --detach -- python3 -m http.server",
    "keelvm exec dev -- curl -s --retry 9 --retry-connrefused localhost:8000/note",
    "keelvm fork dev copy",
    "keelvm exec copy -- sh -c 'echo changed > note; curl -s localhost:8000/note'",
    "keelvm exec dev -- curl -s localhost:8000/note",
]
ROW, COLUMN, MARGIN = 20, 8.5, 16


def record():
    """Each line, and whether it was typed."""
    with tempfile.TemporaryDirectory() as home:
        env = manual.environment() | {"KEELVM_HOME": home}

        def run(command):
            return subprocess.check_output(
                command, shell=True, env=env, stderr=subprocess.STDOUT, text=True
            )

        run("keelvm run true")  # For what is built and said only once.
        try:
            for command in COMMANDS:
                yield f"$ {command}", True
                yield from ((line, False) for line in run(command).splitlines())
        finally:
            run("keelvm rm --force dev copy")


def draw(lines):
    width = round(COLUMN * max(len(line) for line, _ in lines)) + 2 * MARGIN
    size = f'width="{width}" height="{ROW * len(lines) + 2 * MARGIN}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="14">',
        f'<rect {size} rx="8" fill="#1e2228"/>',
    ]
    for number, (line, is_typed) in enumerate(lines):
        place = f'x="{MARGIN}" y="{MARGIN + ROW * number + 14}"'
        colour = "#f0f0f0" if is_typed else "#8fd19e"
        parts.append(f'<text {place} fill="{colour}" xml:space="preserve">{escape(line)}</text>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (manual.DOCS / "terminal.svg").write_text(draw(list(record())))
