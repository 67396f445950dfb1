"""Filling a sandbox's folder with the files that its plan needs."""

import os

from keelvm_build import ext4
from keelvm_build.host import tools

from ..errors import NoSuchSnapshot
from ..home import records, snapshots, store
from ..home.folders import Folder
from ..home.records import SavedMachine
from ..vmm.machine import ROOT_DISK
from .plan import Plan, Source


def prepare(folder: Folder, plan: Plan) -> None:
    """A copy of a snapshot is made as a paused sandbox, which the launch resumes like any other.

    A new sandbox's record is written last, so a folder that has one is complete.
    """
    is_new = folder.is_new()
    snapshots.drop_drafts(folder)
    if plan.source:
        _copy(plan.source, folder, with_memory=bool(plan.restores))
    if not plan.restores:
        _prepare_cold_boot(folder, plan, is_new=is_new)
    if is_new:
        records.save(folder.config_file, plan.config, durable=not folder.is_throwaway)


def _copy(source: Source, folder: Folder, *, with_memory: bool) -> None:
    try:
        snapshots.copy_disks(*source, folder.path)
        if with_memory:
            snapshots.link_memory(*source, folder)
    finally:
        # If another has its name by now, the disk could be of one and the memory of the other.
        if records.load(source.path / snapshots.RECORD, SavedMachine) != source.saved:
            raise NoSuchSnapshot(f"snapshot {source.path.name!r} was removed while it was copied")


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
    # A disk only ever grows. The guest then grows the filesystem into the new room. One that has
    # been truncated is left so, for the guest to refuse: zeros would hide the damage.
    stored = folder.config()
    if (stored.disk_size if stored else 0) <= disk.stat().st_size < config.disk_size:
        os.truncate(disk, config.disk_size)
