"""Running a machine under Firecracker, from within the sandbox's folder."""

import json
import os
import shutil
import socket
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import anyio

from keelvm_build import programs
from keelvm_build.architectures import HOST
from keelvm_build.host import tools
from keelvm_build.qemu import named_by
from vsock_rpc.internal import in_thread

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

VSOCK_FAULTS = {
    "1.16.0": "vsock can stay dead after a restore, and after a pause",
    "1.16.1": "vsock takes no new connections after a pause, as when a snapshot has failed",
}

REPORTS_FREE_PAGES_SINCE = (1, 14)

# After a restore, each block that the guest reports becomes a mapping of its own in Firecracker.
# Linux lets a process have 65,530 by default, and past that even its own allocations fail.
MAX_REPORTED_BLOCKS = 32768

_API = "api.sock"


def program() -> str | None:
    found = named_by("KEELVM_FIRECRACKER") or shutil.which("firecracker")
    return found and os.path.abspath(found)


class Firecracker(Vmm):
    def __init__(
        self, machine: Machine, keep_open: Sequence[int], saved: Path | None, folders: Sequence[int]
    ) -> None:
        self._machine = machine
        self._saved = saved
        # The saved file holds the pages that the process has not touched.
        self._loaded = (saved / MEMORY).stat().st_blocks * 512 if saved else 0
        Path(_API).unlink(missing_ok=True)
        self.process = spawn([program() or "", "--api-sock", _API, "--level", "Error"], keep_open)

    async def start(self) -> None:
        if self._saved:
            # It maps the file privately, so copies share the pages that none has written.
            memory = {"backend_type": "File", "backend_path": str(self._saved / MEMORY)}
            state = str(self._saved / STATE)
            await self._call("PUT", "/snapshot/load", snapshot_path=state, mem_backend=memory)
            return
        machine = self._machine
        size = machine.memory >> 20
        await self._call("PUT", "/machine-config", vcpu_count=machine.cpus, mem_size_mib=size)
        await self._call(
            "PUT",
            "/boot-source",
            kernel_image_path=KERNEL,
            initrd_path=INITRAMFS,
            boot_args=" ".join([*HOST.firecracker_arguments, *machine.arguments]),
        )
        for number, name in enumerate([ROOT_DISK, *machine.read_only_disks]):
            await self._call(
                "PUT",
                f"/drives/disk{number}",
                drive_id=f"disk{number}",
                path_on_host=name,
                is_root_device=False,
                is_read_only=bool(number),
                cache_type="Unsafe" if number else "Writeback",  # Or flushes would go nowhere.
            )
        if machine.nic:
            tap = machine.nic.removeprefix("tap:")
            await self._call("PUT", "/network-interfaces/eth0", iface_id="eth0", host_dev_name=tap)
        if machine.balloon:
            # It stays empty, and is there for the guest's reports.
            await self._call(
                "PUT", "/balloon", amount_mib=0, deflate_on_oom=True, free_page_reporting=True
            )
        await self._call("PUT", "/vsock", guest_cid=3, uds_path=SOCKET)
        await self._call("PUT", "/actions", action_type="InstanceStart")

    async def freeze(self) -> None:
        await self._call("PATCH", "/vm", state="Paused")

    async def save(self, into: Path) -> None:
        files = {"snapshot_path": str(into / STATE), "mem_file_path": str(into / MEMORY)}
        await self._call("PUT", "/snapshot/create", **files)

    async def thaw(self) -> None:
        await self._call("PATCH", "/vm", state="Resumed")

    def resident_memory(self) -> int:
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return min(self._loaded + int(pages) * os.sysconf("SC_PAGE_SIZE"), self._machine.memory)

    async def compact(self, saved: Path) -> None:
        await in_thread(partial(_dig_holes, saved / MEMORY))

    async def _call(self, method: str, path: str, **body: object) -> None:
        request = partial(self._request, method, path, json.dumps(body))
        await anyio.to_thread.run_sync(request, abandon_on_cancel=True)

    def _request(self, method: str, path: str, body: str) -> None:
        import http.client  # Here, to keep it off the start of every command.

        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            while connection.sock.connect_ex(_API):
                if self.process.poll() is not None:
                    raise VmmError("Firecracker has ended")
                time.sleep(0.002)
            try:
                connection.request(method, path, body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                answer = response.read()
            except (OSError, http.client.HTTPException) as error:
                raise VmmError(f"Firecracker did not answer {method} {path}: {error}") from None
        if response.status >= 300:
            fault = json.loads(answer)["fault_message"]
            raise VmmRefused(f"Firecracker refused {method} {path}: {fault}")


def _dig_holes(path: Path) -> None:
    tools.run([programs.find("fallocate"), "--dig-holes", path])
