"""Filling a sandbox's folder with the files that its plan needs."""

import os

from keelvm_build import ext4
from keelvm_build.host import tools

from ..home import records, snapshots, store
from ..home.folders import Folder
from ..vmm.machine import ROOT_DISK
from .plan import Plan


def prepare(folder: Folder, plan: Plan) -> None:
    """A copy of a snapshot is made as a paused sandbox, which the launch resumes like any other.

    A new sandbox's record is written last, so a folder that has one is complete.
    """
    is_new = folder.is_new()
    if plan.source:
        snapshots.copy_disks(plan.source.path, plan.source.saved, folder.path)
    if not plan.restores:
        _prepare_cold_boot(folder, plan, is_new=is_new)
    elif plan.source:
        snapshots.link_memory(plan.source.path, plan.source.saved, folder)
    if is_new:
        records.save(folder.config_file, plan.config, durable=not folder.is_throwaway)


def _prepare_cold_boot(folder: Folder, plan: Plan, *, is_new: bool) -> None:
    if folder.paused.exists():
        snapshots.remove(folder.paused)
    for name, digest in plan.files.items():
        store.link(digest, folder.path / name)
    config, disk = plan.config, folder.path / ROOT_DISK
    if is_new and not disk.exists():
        if config.has_image:
            ext4.create(disk, config.disk_size)
        else:
            tools.copy_sparse(config.source or "", disk)
    # A disk only ever grows. The guest then grows the filesystem into the new room.
    if disk.stat().st_size < config.disk_size and config != folder.config():
        os.truncate(disk, config.disk_size)
