"""A command in a lasting shell, beside the same string as a job of its own."""

import time
from functools import partial

from keelvm import Sandbox
from qemu_tests.benchmarks.report import clocked

COMMANDS = {"a builtin": ("echo a", 40), "a program": ("ls /", 40), "$( )": ("echo $(ls /)", 30)}
OUTPUT = "head -c 64M /dev/zero"


def shell(report, scratch):
    with Sandbox.start() as box, box.shell() as lasting:

        def race(title, command, rounds):
            contenders = {
                "box.run": clocked(partial(box.run, command, check=True, max_output=0)),
                "shell.run": clocked(partial(lasting.run, command, check=True, max_output=0)),
            }
            return report.race(title, contenders, rounds, partial(time.sleep, 0.03))

        for title, (command, rounds) in COMMANDS.items():
            seconds = race(f"Run {title}: `{command}`", command, rounds)
            ratio = seconds["box.run"] / seconds["shell.run"]
            report.target(f"Run {title} in a shell, against box.run", ratio, least=1)
        race("Leave a process behind: `sleep 1 &`", "sleep 1 &", 10)
        race("Read 64 MiB of a command's output", OUTPUT, 3)
