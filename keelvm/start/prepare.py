"""Filling a sandbox's folder with the files that its plan needs."""

import os

from keelvm_build import ext4, store
from keelvm_build.host import sparse

from ..errors import NoSuchSnapshot
from ..home import records, snapshots
from ..home.folders import SAVED, Folder
from ..home.records import SavedMachine
from ..vmm import layers
from ..vmm.machine import ROOT_DISK, layer_file
from .plan import Plan, Source


def prepare(folder: Folder, plan: Plan) -> None:
    """A copy of a snapshot is made as a paused sandbox, which the launch resumes like any other.

    A new sandbox's record is written last, so a folder that has one is complete.
    """
    is_new = folder.is_new()
    snapshots.drop_drafts(folder)
    if plan.source:
        _copy(plan.source, folder, plan)
    elif not is_new:
        layers.tidy(folder.path)
    if not plan.restores:
        _prepare_cold_boot(folder, plan, is_new=is_new)
    if is_new:
        records.save(folder.config_file, plan.config, durable=not folder.is_throwaway)


def _copy(source: Source, folder: Folder, plan: Plan) -> None:
    try:
        snapshots.link_fixed_files(source.path, source.saved.machine, folder.path)
        if source.is_shared and plan.machine.vmm == "qemu":
            layers.link(layers.chain(source.path), folder.path)
            layers.add_top(folder.path)
            layers.tidy(folder.path)
        else:
            layers.copy(source.path, folder.path / ROOT_DISK)
        if source.is_shared:
            os.utime(source.path)  # Its last use.
        if plan.restores:
            snapshots.link_memory(source.path, source.saved, folder, copy=source.is_anothers)
    finally:
        # If another has its name by now, the disk could be of one and the memory of the other.
        if records.load(source.path / SAVED, SavedMachine) != source.saved:
            raise NoSuchSnapshot(f"snapshot {source.path.name!r} was removed while it was copied")


def _prepare_cold_boot(folder: Folder, plan: Plan, *, is_new: bool) -> None:
    config, disk = plan.config, folder.path / ROOT_DISK
    files = layers.chain(folder.path)
    if len(files) > 1 and (
        plan.machine.vmm != "qemu" or files[0].stat().st_size < config.disk_size
    ):
        layers.flatten(folder.path)
    else:
        layers.check(files)
    if folder.paused.exists():
        snapshots.remove(folder.paused)
    for name, digest in plan.files.items():
        store.link(digest, folder.path / name)
    for layer in folder.path.glob(layer_file("*")):  # Its image may have been joined into one file.
        if layer.name not in plan.files:
            layer.unlink()
    if layers.top(folder.path) != disk:
        return
    if is_new and not disk.exists():
        if config.has_image:
            ext4.create(disk, config.disk_size)
        else:
            sparse.copy(config.source or "", disk)
    # A disk only ever grows. The guest then grows the filesystem into the new room. One that has
    # been truncated is left so, for the guest to refuse: zeros would hide the damage.
    stored = folder.config()
    if (stored.disk_size if stored else 0) <= disk.stat().st_size < config.disk_size:
        os.truncate(disk, config.disk_size)
