"""What the history adds to a short job, and how long the list of changes takes."""

from unittest import mock

from keelvm import Sandbox
from keelvm.start import plan
from qemu_tests.benchmarks.report import clocked


def history(report, scratch):
    """A guest that boots without `keelvm.hold` keeps no record, and so never answers for one."""
    without = [word for word in plan.ARGUMENTS if word != "keelvm.hold"]
    with mock.patch.object(plan, "ARGUMENTS", without):
        plain = Sandbox.start(warm=False)
    with plain, Sandbox.start(warm=False) as box:
        contenders = {
            name: clocked(lambda one=one: [one.run(["true"]) for _ in range(50)])
            for name, one in {"with a history": box, "without": plain}.items()
        }
        kept, bare = report.race("50 short jobs", contenders, 31).values()
        assert (len(box.history()), len(plain.history())) == (1 + 50 * 31, 1)
    report.target("A short job with a history, against one without", kept / bare, most=1.03)


def changes(report, scratch):
    def start():
        with Sandbox.start(image="default") as box:
            box.run(["true"])

    script = "find /usr/share/doc -type d | head -100 | sed s,$,/new, | xargs touch"
    boxes = {
        state: Sandbox.start(state, image="default") for state in ("running", "paused", "stopped")
    }
    for box in boxes.values():
        box.run(script, check=True)
    boxes["paused"].pause()
    boxes["stopped"].stop()
    contenders = {state: clocked(box.changes) for state, box in boxes.items()}
    time = report.race("100 changed files", contenders | {"a warm start": clocked(start)}, 5)
    for state, box in boxes.items():
        box.remove()
        ratio = time[state] / time["a warm start"]
        report.target(f"The changes of a {state} sandbox, in warm starts", ratio, most=3)
