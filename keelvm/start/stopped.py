"""A snapshot of a sandbox that is stopped or paused. No VM runs for it."""

import os
from pathlib import Path

from keelvm_build import store
from keelvm_build.host import locks

from ..home import records, snapshots
from ..home.folders import SAVED, Folder
from ..supervisor import client
from ..vmm import layers
from ..vmm.machine import MEMORY, ROOT_DISK, STATE
from .plan import cold_plan
from .prepare import prepare
from .request import Request


def snapshot(folder: Folder, into: Path) -> None:
    """Fill the empty folder `into`, or raise `AlreadyRunning`."""
    folder.require()
    with folder.locked(), locks.locked(folder.disk_lock), store.using():
        config = client.config_of(folder)
        if folder.paused.exists():
            saved = snapshots.read(folder.paused)
            snapshots.check_memory(folder.paused, saved, f"sandbox {folder.name!r}")
            machine = saved.machine
            for name in (MEMORY, STATE):
                os.link(folder.paused / name, into / name)
        else:
            prepare(folder, plan := cold_plan(Request({}), config.at_next_boot, folder.path))
            records.save(folder.config_file, config := plan.config, durable=True)
            machine = plan.machine
        snapshots.link_fixed_files(folder.path, machine, into)
        files = layers.chain(folder.path)
        # A disk that is as deep as it may be can take no further layer.
        if machine.vmm == "qemu" and len(files) + 1 < layers.MAX_DEPTH:
            layers.add_top(folder.path)
            layers.link(layers.chain(folder.path)[:-1], into)
            layers.tidy(folder.path)
        else:
            layers.copy(folder.path, into / ROOT_DISK)
        record = snapshots.describe_files(into, folder, config, machine, layers.chain(into))
        records.save(into / SAVED, record)
