"""A desktop's start, and its calls beside the e2b-desktop SDK's in the same guest."""

import itertools

from keelvm import Sandbox
from qemu_tests.benchmarks.report import clocked
from qemu_tests.e2b_api.support import WAIT, serving


def desktop(report, scratch):
    import e2b
    import e2b_desktop

    boxes = []

    def start(image, use):
        boxes.append(Sandbox.start(image=image))
        use(boxes[-1])

    def stop():
        while boxes:
            boxes.pop().stop()

    contenders = {
        "default, to a command": clocked(lambda: start("default", lambda box: box.run(["true"]))),
        "desktop, to a screenshot": clocked(
            lambda: start("desktop", lambda box: box.desktop.screenshot())
        ),
    }
    for make_warm in contenders.values():
        make_warm()
    default, ours = report.race("A warm start", contenders, 7, stop).values()
    stop()
    report.target("A desktop's start, against the default image's", ours / default, most=3)

    with serving("--image=desktop") as _, e2b.Sandbox.create(**WAIT) as made:
        theirs = e2b_desktop.Sandbox.connect(made.sandbox_id, **WAIT)
        [info] = [info for info in Sandbox.list() if made.sandbox_id in info.name]
        places = itertools.cycle([(600, 600), (700, 700)])
        with Sandbox.connect(info.name) as box:
            for title, calls in {
                "A screenshot": (box.desktop.screenshot, theirs.screenshot),
                "A click": (
                    lambda: box.desktop.click(*next(places)),
                    lambda: theirs.left_click(*next(places)),
                ),
            }.items():
                contenders = dict(zip(("keelvm", "e2b-desktop"), map(clocked, calls), strict=True))
                ours, peer = report.race(title, contenders, 11).values()
                report.target(f"{title}, against e2b-desktop's", ours / peer, most=0.5)
