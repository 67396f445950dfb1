"""`make picture`: run the README's command on a terminal, and draw that as an animated SVG."""

import os
import pty
import select
import subprocess
import tempfile
import termios
import time
from html import escape
from pathlib import Path

import pyte

from qemu_tests import manual
from qemu_tests.agents.example import COMMAND, example

ROWS, COLUMNS = 16, 112
ROW, COLUMN, MARGIN = 19, 7.85, 14
FRAMES, LENGTH, HOLD = 36, 14, 10  # Seconds for the whole run, and for its last frame.


def record():
    """The screen, once a second."""
    stream, frames = pyte.ByteStream(screen := pyte.Screen(COLUMNS, ROWS)), []
    stream.feed(f"$ {COMMAND}\r\n".encode())
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (ROWS, COLUMNS))
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, example(Path(folder)) as run:
        subprocess.run(["keelvm", "run", "true"], env=run.env, check=True)  # For what is said once.
        with subprocess.Popen(run.words, cwd=run.app, env=run.env, **streams) as process:
            while not frames or process.returncode is None:
                frames.append(screen.display)
                time.sleep(1)
                process.poll()
                while select.select([ours], [], [], 0)[0]:
                    stream.feed(os.read(ours, 1 << 16))
    assert process.returncode == 0, screen.display
    return [*frames[:: -(-len(frames) // FRAMES)], screen.display]


def draw(frames):
    """The frames are a strip that moves past. Where nothing is animated, the last one shows."""
    width, height = round(COLUMN * COLUMNS) + 2 * MARGIN, ROW * ROWS + 2 * MARGIN
    size, last = f'width="{width}" height="{height}"', len(frames) - 1
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="13">',
        f"<style>g {{ animation: play {LENGTH + HOLD}s infinite }} text {{ white-space: pre }}",
        f"@keyframes play {{ 0% {{ transform: translateY({last * height}px);",
        f"animation-timing-function: steps({last}) }}",
        f"{100 * LENGTH // (LENGTH + HOLD)}%, 100% {{ transform: none }} }}</style>",
        f'<rect {size} rx="8" fill="#1e2228"/><g fill="#8fd19e">',
    ]
    for number, frame in enumerate(frames):
        for row, line in enumerate(map(str.rstrip, frame)):
            place = f'x="{MARGIN}" y="{(number - last) * height + MARGIN + ROW * row + 13}"'
            colour = ' fill="#f0f0f0"' * line.startswith("$ ")
            parts += [f"<text {place}{colour}>{escape(line)}</text>"] * bool(line)
    return "\n".join([*parts, "</g></svg>\n"])


if __name__ == "__main__":
    (manual.DOCS / "terminal.svg").write_text(draw(record()))
