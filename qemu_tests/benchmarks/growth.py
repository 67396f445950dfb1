"""Whether ten times the work takes ten times as long. The small size runs before and after."""

import shutil
from functools import partial

import anyio

import vsock_rpc
from qemu_tests.benchmarks import calls
from qemu_tests.benchmarks.report import timed
from qemu_tests.benchmarks.transfers import SIZE, make_file, make_tree


def growth(report, scratch):
    with calls.start() as box:

        def jobs(count):
            async def at_once():
                async with vsock_rpc.connect_async(box.address) as guest:
                    async with anyio.create_task_group() as group:
                        for _ in range(count):
                            group.start_soon(partial(guest.run, [calls.TRUE], check=True))

            return timed(lambda: anyio.run(at_once))

        def round_trip(make, size):
            (folder := scratch / "trip").mkdir()
            source, place = make(folder / "source", size), f"/trip{next(names)}"
            seconds = timed(lambda: box.files.upload(source, place))
            seconds += timed(lambda: box.files.download(place, folder / "back"))
            shutil.rmtree(folder)
            return seconds

        names = iter(range(99))
        for title, work, small in (
            ("jobs at once", jobs, 100),
            ("files in and out", partial(round_trip, make_tree), 5000),
            ("bytes in and out", partial(round_trip, make_file), SIZE),
        ):
            before, large, after = work(small), work(10 * small), work(small)
            samples = {f"{small:,}": [before, after], f"{10 * small:,}": [large]}
            few, many = report.add(f"Growth in {title}", "s", samples).values()
            report.target(f"Ten times the {title}", many / few, most=15)
