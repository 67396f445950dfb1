"""Running a machine under QEMU, from within the sandbox's folder."""

import os
import socket
import subprocess
import threading
import traceback
from collections.abc import Sequence

from keelvm_build import tools

from .accel import QEMU
from .machine import INITRAMFS, KERNEL, ROOT_DISK, SOCKET, Machine
from .vhost.device import Device

# Emulated, "fast" string copies go a byte at a time, and a fifth page level slows each miss.
_EMULATED_CPU = "max,erms=off,fsrm=off,la57=off"
# Slots are fixed, because a saved machine has to find its devices where it left them.
_VSOCK_SLOT = 3
_FIRST_DISK_SLOT = 4


def launch(machine: Machine, keep_open: Sequence[int]) -> subprocess.Popen[bytes]:
    """Start QEMU, with the console on its stdout. It cannot outlive the calling thread."""
    ours, theirs = socket.socketpair()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(SOCKET)
    listener.listen(socket.SOMAXCONN)
    # RAM is a file of ours, not of QEMU's, so that it can be copied without touching each page.
    ram = os.memfd_create("keelvm-ram")
    os.ftruncate(ram, machine.memory)
    with theirs:
        process = subprocess.Popen(
            [tools.find("setpriv"), "--pdeathsig", "KILL", *command(machine, ram, theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            pass_fds=(ram, theirs.fileno(), *keep_open),
        )
    os.close(ram)
    threading.Thread(target=_serve, args=(Device(ours, listener), process), daemon=True).start()
    return process


def command(machine: Machine, ram: int, vhost: int) -> list[str]:
    # `microvm` hangs at times under emulation, and cannot unplug the vsock device to be saved.
    options = {
        "-machine": "pc,memory-backend=ram,smm=off,usb=off,vmport=off",
        "-accel": machine.accel,
        "-cpu": "host" if machine.accel == "kvm" else _EMULATED_CPU,
        "-smp": str(machine.cpus),
        "-m": f"{machine.memory}B",
        "-object": f"memory-backend-file,id=ram,share=on,size={machine.memory},"
        f"mem-path=/proc/self/fd/{ram}",
        "-sandbox": "on,obsolete=deny,elevateprivileges=deny,spawn=deny",
        "-display": "none",
        "-serial": "stdio",
        "-kernel": KERNEL,
        "-initrd": INITRAMFS,
        "-append": " ".join(["console=ttyS0", "reboot=t", "panic=-1", *machine.arguments]),
        "-chardev": f"socket,id=vsock,fd={vhost}",
        "-device": f"vhost-user-vsock-pci,id=vsock,chardev=vsock,addr={_VSOCK_SLOT:#x}",
    }
    words = [tools.find(QEMU), "-nodefaults", "-no-user-config", "-no-reboot"]
    words += [word for option in options.items() for word in option]
    for number, name in enumerate([ROOT_DISK, *machine.read_only_disks]):
        # By default QEMU pauses the guest when the host's disk is full, which looks like a hang.
        access = "readonly=on" if number else "discard=unmap,werror=report"
        words += ["-drive", f"if=none,id=disk{number},format=raw,{access},file={name}"]
        slot = _FIRST_DISK_SLOT + number
        words += ["-device", f"virtio-blk-pci,drive=disk{number},addr={slot:#x}"]
    return words


def _serve(device: Device, process: subprocess.Popen[bytes]) -> None:
    try:
        device.serve()
    except Exception:
        traceback.print_exc()
        process.kill()  # No one could ever reach it again.
