"""Running a machine under QEMU, from within the sandbox's folder."""

import json
import socket
import subprocess
import threading
import traceback
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import anyio

from keelvm_build import layered
from keelvm_build.architectures import BY_NAME
from keelvm_build.host import tools
from keelvm_build.qemu import SECCOMP, VSOCK_DRIVER, find, series
from vsock_rpc.internal import Background, in_thread

from ..linux import path_of
from . import layers
from .joining import JoinedDisk
from .machine import (
    INITRAMFS,
    KERNEL,
    MEMORY,
    ROOT_DISK,
    SOCKET,
    STATE,
    Machine,
    Vmm,
    VmmError,
    VmmRefused,
    spawn,
)
from .qmp import Monitor
from .ram import Ram
from .vhost.device import Device

# Slots are fixed, because a saved machine has to find its devices where it left them.
_PORT = "pcie-root-port,id=pluggable,chassis=1,addr=0x3"
_VSOCK = {"driver": VSOCK_DRIVER, "id": "vsock", "chardev": "vsock", "bus": "pluggable"}
_FIRST_DISK_SLOT = 4
_FIRST_FOLDER_SLOT = 0x16
_BASE_FILES = 64  # Open files, in QEMU and in the supervisor alike, with room to spare.
_UNPLUG_TIMEOUT = 15
_POLL = 0.005
_SLOW_POLL = 0.05
_FILE_URI_SINCE = (8, 2)  # Before, a file is given as `fd:`, which 11.0 refuses.
_PARALLEL_EMULATION_SINCE = (8, 1)


class Qemu(Vmm):
    def __init__(
        self, machine: Machine, keep_open: Sequence[int], saved: Path | None, folders: Sequence[int]
    ) -> None:
        self._machine = machine
        self._saved = saved
        self._replugging: Background | None = None
        self._plugged = saved is None
        self._joined = {
            name: JoinedDisk(f"disk{number}", name, parts)
            for number, name in enumerate(machine.read_only_disks, 1)
            if (parts := layered.parts(Path(name)))
        }
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(SOCKET)
        listener.listen(socket.SOMAXCONN)
        self._ram = Ram(machine.memory, saved and saved / MEMORY)
        (vhost, their_vhost), (qmp, their_qmp) = socket.socketpair(), socket.socketpair()
        with their_vhost, their_qmp:
            fds = self._ram.fds[0], their_vhost.fileno(), their_qmp.fileno()
            disk = layers.top(Path())
            words = tools.words([find(BY_NAME[machine.arch], machine.version)])
            words += arguments(machine, *fds, restoring=bool(saved), disk=disk, joined=self._joined)
            self.process = spawn(
                [*words, *_folder_arguments(folders)], (*fds, *self._ram.fds, *folders, *keep_open)
            )
        self._monitor = Monitor(qmp)
        self._device = device = Device(vhost, listener)
        threading.Thread(target=_serve, args=(device, self.process), daemon=True).start()

    async def start(self) -> None:
        await self._monitor.call("qmp_capabilities")
        skip_ram = {"capability": "x-ignore-shared", "state": True}
        await self._monitor.call("migrate-set-capabilities", {"capabilities": [skip_ram]})
        if self._saved:
            may_share = self._machine.may_share
            await in_thread(partial(self._ram.load, self.process.pid, may_share=may_share))
            self._device.traced = self._ram.traced
            await self._migrate("migrate-incoming", self._saved / STATE, "rb")
            await self._wait_migrated()
            await self._plug()  # The guest gets the interrupt once it runs.

    async def freeze(self) -> None:
        # QEMU will not save a machine that has a vhost-user device.
        if self._replugging:
            await self._replugging.stop()
        self._plugged = False
        with anyio.move_on_after(_UNPLUG_TIMEOUT) as deadline:
            await self._ask_to_unplug()
            await self._wait_unplugged(_POLL)
        if deadline.cancelled_caught:
            driver = BY_NAME[self._machine.arch].board.hotplug_driver
            raise VmmError(f"the guest kept its vsock device: its kernel needs {driver}")
        await self._monitor.call("stop")

    async def save(self, into: Path) -> None:
        for disk in self._joined.values():
            await disk.close(self._monitor)
        await self._migrate("migrate", into / STATE, "wb")
        await in_thread(partial(self._ram.save, into / MEMORY))

    async def thaw(self) -> None:
        if self._plugged:
            await self._monitor.call("cont")
            return
        await self._wait_migrated()
        for disk in self._joined.values():
            await disk.open(self._monitor)
        await self._monitor.call("cont")
        if await self._is_unplugged():
            await self._plug()
        else:
            self._replugging = Background(self._plug_once_free)

    async def write_to(self, layer: Path) -> None:
        file = {"snapshot-file": layers.name_of(layer), "format": "qcow2", "mode": "existing"}
        await self._monitor.call("blockdev-snapshot-sync", {"device": "disk0", **file})

    async def begin_merge(self, base: Path) -> None:
        # QEMU knows the bottom layer by the name under which it opened it.
        names = {layers.name_of(base), *([ROOT_DISK] if layers.format_of(base) == "raw" else [])}
        nodes = await self._monitor.call("query-named-block-nodes", {"flat": True})
        found = [n["node-name"] for n in nodes if n["drv"] != "file" and _file_of(n) in names]
        if not found:
            raise VmmRefused(f"QEMU does not have {base} open")
        # QEMU would change the header before it has flushed what it copied. A freeze flushes that.
        job = {"job-id": "merge", "device": "disk0", "auto-finalize": False, "auto-dismiss": False}
        await self._monitor.call(
            "block-stream", job | {"base-node": found[0], "backing-file": base.name}
        )
        await self._wait_for_merge("pending")

    async def end_merge(self, *, keep: bool) -> None:
        if await self._monitor.call("query-jobs"):
            await self._monitor.call("job-finalize" if keep else "job-cancel", {"id": "merge"})
            with nullcontext() if keep else suppress(VmmRefused):
                await self._wait_for_merge("concluded")

    async def _wait_for_merge(self, status: str) -> None:
        while (job := (await self._monitor.call("query-jobs"))[0])["status"] != "concluded":
            if job["status"] == status:
                return
            await anyio.sleep(_SLOW_POLL)
        await self._monitor.call("job-dismiss", {"id": "merge"})
        if "error" in job:
            raise VmmRefused(f"QEMU could not merge the disk's layers: {job['error']}")

    def resident_memory(self) -> int:
        return self._ram.used()

    async def _plug(self) -> None:
        await self._monitor.call("device_add", _VSOCK)
        self._monitor.deleted.clear()
        self._plugged = True

    async def _ask_to_unplug(self) -> None:
        while not await self._is_unplugged():
            try:
                await self._monitor.call("device_del", {"id": "vsock"})
                return
            except VmmRefused as error:
                if "guest is busy" not in str(error):  # With the slot, after the last plug.
                    raise
            await anyio.sleep(_SLOW_POLL)

    async def _plug_once_free(self) -> None:
        """A guest that was only slow must not be left without its device."""
        await self._wait_unplugged(0.5)
        await self._plug()

    async def _is_unplugged(self) -> bool:
        await self._state()  # Events are read on the way to an answer.
        return "vsock" in self._monitor.deleted

    async def _wait_unplugged(self, interval: float) -> None:
        while not await self._is_unplugged():  # noqa: ASYNC110
            await anyio.sleep(interval)

    async def _migrate(self, command: str, path: Path, mode: str) -> None:
        with open(path, mode) as file:  # noqa: ASYNC230
            if series(self._machine.version) >= _FILE_URI_SINCE:
                # QEMU would take ",offset=" in the file's own path for an option.
                uri = f"file:{path_of(file.fileno())}"
            else:
                await self._monitor.call("getfd", {"fdname": "state"}, file.fileno())
                uri = "fd:state"
            await self._monitor.call(command, {"uri": uri})
        while (status := await self._monitor.call("query-migrate")).get("status") != "completed":
            if status.get("status") in ("failed", "cancelled"):
                raise VmmError(f"QEMU could not {command}: {status.get('error-desc')}")
            await anyio.sleep(_POLL)

    async def _wait_migrated(self) -> None:
        # A migration is reported as over before the machine has left these, which refuse `cont`.
        while await self._state() in ("finish-migrate", "inmigrate"):  # noqa: ASYNC110
            await anyio.sleep(_POLL)

    async def _state(self) -> str:
        return str((await self._monitor.call("query-status"))["status"])


def arguments(
    machine: Machine,
    ram: int,
    vhost: int,
    qmp: int,
    *,
    restoring: bool,
    disk: Path = Path(ROOT_DISK),
    joined: Mapping[str, JoinedDisk] = {},
) -> list[str]:
    """The hardware that these describe is part of the stored format."""
    board = BY_NAME[machine.arch].board
    options = [
        ("-machine", f"{machine.machine_type},memory-backend=ram,{board.options}"),
        ("-accel", _accelerator(machine)),
        ("-cpu", "host" if machine.accel == "kvm" else board.emulated_cpu),
        ("-smp", str(machine.cpus)),
        ("-m", f"{machine.memory}B"),
        (
            "-object",
            f"memory-backend-file,id=ram,share=on,size={machine.memory},mem-path=/proc/self/fd/{ram}",
        ),
        ("-sandbox", SECCOMP),
        ("-display", "none"),
        ("-serial", "stdio"),
        ("-kernel", KERNEL),
        ("-initrd", INITRAMFS),
        ("-append", " ".join([*board.arguments, *machine.arguments])),
        ("-chardev", f"socket,id=qmp,fd={qmp}"),
        ("-qmp", "chardev:qmp"),
        ("-chardev", f"socket,id=vsock,fd={vhost}"),
        ("-device", _PORT),
        ("-incoming", "defer")
        if restoring
        else ("-device", ",".join(f"{key}={value}" for key, value in _VSOCK.items())),
    ]
    for number, name in enumerate([layers.name_of(disk), *machine.read_only_disks]):
        # By default QEMU pauses the guest when the host's disk is full, which looks like a hang.
        access = "readonly=on" if number else "discard=unmap,werror=report"
        slot = _FIRST_DISK_SLOT + number
        kind = "raw" if number else layers.format_of(disk)
        drive = "-drive", f"if=none,id=disk{number},format={kind},{access},file={name}"
        options += joined[name].options() if name in joined else [drive]
        options.append(("-device", f"virtio-blk-pci,drive=disk{number},addr={slot:#x}"))
    if machine.balloon:
        options.append(("-device", "virtio-balloon-pci,free-page-reporting=on,addr=0x1"))
    if machine.nic:
        tap = f"tap,ifname={machine.nic.removeprefix('tap:')},script=no,downscript=no"
        options.append(("-netdev", f"{'user,ipv6=off' if machine.nic == 'nat' else tap},id=nic"))
        options.append(("-device", "virtio-net-pci,netdev=nic,romfile=,addr=0x2"))
    flags = ["-nodefaults", "-no-user-config", "-no-reboot", *(["-S"] if restoring else [])]
    return [*flags, *(word for option in options for word in option)]


def _folder_arguments(connections: Sequence[int]) -> list[str]:
    words = []
    for number, fd in enumerate(connections):
        tag, slot = f"keelvm{number}", _FIRST_FOLDER_SLOT + number
        words += ["-chardev", f"socket,id={tag},fd={fd}"]
        words += ["-device", f"vhost-user-fs-pci,chardev={tag},tag={tag},addr={slot:#x}"]
    return words


def _accelerator(machine: Machine) -> str:
    # An older QEMU can keep its translation of code that another CPU rewrites meanwhile. Linux
    # patches itself so, at boot and later, and then panics on a breakpoint that is no longer there.
    if machine.accel == "tcg" and series(machine.version) < _PARALLEL_EMULATION_SINCE:
        return "tcg,thread=single" if machine.cpus > 1 else "tcg"
    return machine.accel


def files_needed(machine: Machine) -> int:
    """QEMU opens two files for each queue only once the guest runs, and goes on if it cannot."""
    queues = machine.cpus * (1 + len(machine.read_only_disks))
    return _BASE_FILES + layers.MAX_DEPTH + len(machine.image_layers) + 2 * queues


def _file_of(node: Mapping[str, str]) -> str:
    """QEMU describes a layer in JSON once its header's name for the one below is not QEMU's own."""
    if not node["file"].startswith("json:"):
        return node["file"]
    return str(json.loads(node["file"].removeprefix("json:"))["file"]["filename"])


def _serve(device: Device, process: subprocess.Popen[bytes]) -> None:
    try:
        device.serve()
    except Exception:
        traceback.print_exc()
        process.kill()  # No one could ever reach it again.
