"""PID 1, from its first line to the VM's end."""

import fcntl
import gc
import os
import resource
import signal
import socket
import struct
import sys
import time
from _frozen_importlib_external import PathFinder
from contextlib import suppress
from typing import NoReturn

import trio

from harness_loader import disks as harness_disks
from harness_loader.manifest import HarnessError
from vsock_rpc.wire.base import PORT

from .. import console
from ..jobs.children import NAME, Children
from ..jobs.groups import Cgroups, memory_for_jobs
from ..linux import accounts, syscalls
from ..linux.fds import write_setting
from ..machine import Machine, memory
from ..network import etc, hostnames
from ..rpc import activity, listening
from ..services import serve
from ..system import identity, saving
from . import guard, seal, settings, systemd
from .filesystems import mounts, shared_memory
from .filesystems.root import Root
from .settings import RUNTIME, BootError

_MODULES = f"{RUNTIME}/modules"
_OPEN_FILES = 16384, 524288  # Jobs inherit these.
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def main(began: float = 0.0) -> NoReturn:
    """`began` is the uptime at the launcher's first line."""
    arguments = guard.arguments(os.getpid())
    if arguments is None:
        sys.exit("keelvm: not PID 1 of a kernel booted with keelvm.init, so doing nothing")
    root = Root()
    try:
        machine = _boot(settings.parse(arguments), root, began)
        with listening.on_vsock(PORT) as listener:
            console.log("listening")
            trio.run(serve, machine, listener)
        if machine.guest_init is not None:
            systemd.stop(machine.guest_init)
    except (BootError, HarnessError, OSError) as error:
        console.log(f"fatal: {error}")
    except BaseException as error:
        console.log_bug(error)
        console.log(f"fatal: {error!r}")
    try:
        _kill_everything()
        root.freeze()
    except BaseException as error:
        console.log(f"the disk was not left clean: {error!r}")
    else:
        console.log("stopped")
    while True:
        # On x86 Firecracker, powering off leaves the VMM running. A restart ends both VMMs.
        syscalls.reboot(syscalls.RB_AUTOBOOT)


def _boot(options: settings.Settings, root: Root, began: float) -> Machine:
    sealed = not (options.privileged or options.guest_init)
    machine = Machine(
        is_init=True, sealed=sealed, hold=options.hold, owner_grace=options.owner_grace
    )
    machine.timeline["init"] = round(began, 3)
    machine.record_step("imports")
    mounts.mount_early()
    _prepare_process()
    _load_modules(with_nic=bool(options.address))
    machine.record_step("modules")
    if options.address:
        _set_up_nic(options)
        machine.has_nic, machine.resolvers = True, options.dns.replace(",", " ").split()
        machine.record_step("network")
    machine.public_roots = os.open(f"{RUNTIME}/roots.pem", os.O_RDONLY)
    _disable_import_search()
    hidden = mounts.HiddenMounts(f"{RUNTIME}/mnt")
    machine.runtime = mounts.open_read_only(RUNTIME, hidden)
    machine.expects_egress = options.egress
    layout = root.assemble(options, hidden)
    if sealed:
        seal.before_switch(layout, hidden)
    mounts.switch_to(layout.path)
    jobs_memory = memory_for_jobs(memory()[1])
    mounts.mount_late(jobs_memory, systemd=bool(options.guest_init), has_image=bool(layout.layers))
    shared_memory.limit_sysv_ipc(jobs_memory)
    for number, path in enumerate(filter(None, options.mounts.split(","))):
        target = harness_disks.make_mount_point(os.fsdecode(bytes.fromhex(path)))
        syscalls.mount(f"keelvm{number}", target, "virtiofs", syscalls.MS_NODEV)
    machine.harnesses = harness_disks.mount_all(
        layout.harnesses, lambda disk, target: mounts.bind(layout.folders[disk], target)
    )
    machine.record_step("mounts")
    machine.image_env, machine.layers = layout.defaults.env, layout.layers
    # Even a read-only mount would do for a job to start a child in another cgroup.
    place = hidden.folder("cgroup") if sealed or options.guest_init else "/sys/fs/cgroup"
    shown = hidden.folder("limits") if sealed else None
    cgroups = Cgroups(mounts.mount_cgroups(place), jobs_memory, shown)
    if shown:
        seal.show_limits(place, shown)
    machine.cgroups, machine.new_group = cgroups, cgroups.new
    activity.make_awake_file()
    write_setting("/proc/sys/fs/inotify/max_user_instances", 1024)  # Each watch is one.
    # Or the kernel would fill the freed parts of a heap again, to make huge pages of them.
    with suppress(FileNotFoundError):
        write_setting("/sys/kernel/mm/transparent_hugepage/khugepaged/max_ptes_none", 0)
    _bring_up_loopback()
    hostnames.check(options.hostname, {})
    socket.sethostname(options.hostname)
    try:
        etc.set_resolvers(machine.resolvers)
    except OSError as error:
        console.log(f"the resolvers are not in /etc: {error}")
    layout.reserve.restore()
    identity.open_random()
    saving.open_drop_caches()
    if sealed:
        seal.after_switch(hidden, [spec.mount_point for spec in machine.harnesses])
    if options.guest_init:
        machine.guest_init = systemd.start(cgroups.for_guest_init())
        machine.record_step("systemd")
    accounts.set_defaults(layout.defaults.user, layout.defaults.workdir)
    return machine


def _prepare_process() -> None:
    # Python's own handler would raise KeyboardInterrupt. PID 1 never gets a default action.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    syscalls.reboot(syscalls.RB_DISABLE_CAD)
    write_setting("/proc/self/comm", NAME.decode())
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_NOFILE, _OPEN_FILES)
    # With no console, the next descriptors that we open would become standard streams.
    while (fd := os.open("/dev/null", os.O_RDWR)) <= 2:
        pass
    os.close(fd)
    gc.freeze()
    gc.enable()  # The launcher turns it off: importing makes no garbage.


def _load_modules(*, with_nic: bool) -> None:
    """The builder has numbered them in the order of their dependencies."""
    for name in sorted(os.listdir(_MODULES)) if os.path.isdir(_MODULES) else ():
        path = f"{_MODULES}/{name}"
        with open(path, "rb", buffering=0) as file:
            try:
                if with_nic or not name.startswith("nic-"):
                    syscalls.load_module(file.fileno())
            except FileExistsError:
                pass
            except OSError as error:
                raise BootError(f"cannot load module {name}: {error.strerror}") from None
        os.unlink(path)


def _set_up_nic(options: settings.Settings) -> None:
    script = "import gc, bundle; gc.disable(); bundle.load('initd.boot.nic').main()"
    python = f"{RUNTIME}/ld.so", f"{RUNTIME}/python"
    words = [*python, "-c", script, options.address, options.gateway]
    if os.waitpid(os.posix_spawn(words[0], words, {}), 0)[1]:
        raise BootError("the NIC could not be set up")


def _disable_import_search() -> None:
    """After the root switch, a search would find whatever a job had put there.

    What is left to import is in memory.
    """
    sys.meta_path.remove(PathFinder)
    sys.path_hooks.clear()
    sys.path_importer_cache.clear()
    sys.path.clear()


def _bring_up_loopback() -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _kill_everything() -> None:
    """Jobs have had their TERM and their grace time by now."""
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
    deadline = time.monotonic() + 2
    while Children().reap() and time.monotonic() < deadline:
        time.sleep(0.01)
