"""Running mmdebstrap in a guest, where the host lacks it or the privilege or the architecture."""

import os
import re
import shlex
import shutil
import subprocess
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .. import accel, cache, debian, ext4, initramfs, programs, qemu
from ..architectures import Arch
from ..host import tools
from ..host.tools import BuildError
from ..kernels import kernel

if TYPE_CHECKING:
    from ..debian.index import Index

INPUTS = "/inputs"  # Where the guest has the packages and the hooks' files.

_DISK_SIZE = 64 << 30  # Both are sparse.
_SHOWN_LINES = 15
_SAY_EVERY = 30
_TOOLS = ("apt", "busybox-static", "mmdebstrap", "mount")
_UNUSED = ("usr/share/doc/", "usr/share/info/", "usr/share/locale/", "usr/share/man/")
_INIT = """#!/busybox sh
/busybox --install -s /bin
for module in /modules/*; do insmod $module; done
mount -t devtmpfs dev /dev
mount -t ext4 /dev/vda /root && cd /root && chown -R 0:0 . &&
mount -t devtmpfs dev dev && mount -t proc proc proc && mount -t sysfs sys sys &&
mkdir dev/pts dev/shm && mount -t devpts pts dev/pts && ln -s /proc/self/fd dev/fd &&
if [ -e sys/class/net/eth0 ]; then
    ip link set lo up && ip link set eth0 up
    ip address add 10.0.2.15/24 dev eth0 && ip route add default via 10.0.2.2
fi && exec switch_root . /bin/sh /install
reboot -f
"""
# Nothing in this root is configured, so it lacks what the packages' scripts would have made.
_INSTALL = """export PATH=/usr/sbin:/usr/bin HOME=/root
cp /usr/share/base-passwd/passwd.master /etc/passwd
cp /usr/share/base-passwd/group.master /etc/group
echo nameserver 10.0.2.3 > /etc/resolv.conf
chmod 1777 /tmp
{{ {command} < /dev/null && touch /done; }} |
    dd of=/dev/vdb bs=1M iflag=fullblock conv=fsync 2> /size
[ -e /done ] && echo "keelvm: wrote $(tail -n 1 /size)"
busybox reboot -f
"""


def bootstrap(
    words: Sequence[str],
    env: Mapping[str, str],
    index: "Index",
    inputs: Path,
    tar: Path,
    arch: Arch,
    *,
    has_network: bool,
) -> None:
    """With `words`, mmdebstrap writes a tar to its output. The files in `inputs` are used up."""
    booted = kernel.debian_kernel(arch)
    is_emulated = bool(arch.is_foreign or accel.kvm_problem())
    command = _qemu(booted.file, arch, is_emulated=is_emulated, has_network=has_network)
    with cache.scratch() as work:
        wanted, root = index.closure([*index.essential(), *_TOOLS]), work / "root"
        debian.extract(wanted, root, lambda path: not path.startswith(_UNUSED))
        (folder := root / INPUTS.lstrip("/")).mkdir()
        for file in inputs.iterdir():
            file.rename(folder / file.name)
        variables = [f"{name}={behind_nat(url)}" for name, url in env.items()]
        line = shlex.join(["env", *variables, "mmdebstrap", "--mode=root", "--verbose", *words])
        (root / "install").write_text(_INSTALL.format(command=line))
        _make_initramfs(work, root / "usr/bin/busybox", booted.modules)
        for disk in (work / "disk", tar):
            disk.touch()
            os.truncate(disk, _DISK_SIZE)
        tools.run([*ext4.mke2fs(), "-d", root, work / "disk"])
        count = len(list(folder.glob("*.deb")))
        shutil.rmtree(root)
        (work / "tar").symlink_to(tar.absolute())  # A name that needs no quoting.
        kind = f"an emulated {arch.name} guest, which is slow" if is_emulated else "a guest"
        cache.log.warning("installing Debian's packages in %s", kind)
        size = _watch(command, work, count)
    os.truncate(tar, min(size, _DISK_SIZE))


def behind_nat(text: str) -> str:
    """A URL on the host's loopback, as the guest reaches it."""
    return re.sub(r"(?<=[/@])(localhost|127\.0\.0\.1)\b", "10.0.2.2", text)


def _watch(command: Sequence[str], work: Path, count: int) -> int:
    """Run the guest, say how far it has come, and return the size of its tar."""
    lines: deque[str] = deque(maxlen=_SHOWN_LINES)
    steps, size, due = set[tuple[str, str]](), None, time.monotonic() + _SAY_EVERY
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=work, **streams) as process:  # type: ignore[call-overload]
        try:
            while line := process.stdout.readline(4096).decode(errors="replace"):
                line = re.sub(r"\x1b\[[\d;]*m", "", line)
                if found := re.search(r"keelvm: wrote (\d+) bytes", line):
                    size = int(found[1])
                elif found := re.match(r"(Unpacking|Setting up) (\S+)", line):
                    steps.add((found[1], found[2]))
                elif not line.startswith(("I: ", "Get:", "Selecting ", "Preparing ")):
                    lines.append(line.strip()[:300])
                if time.monotonic() >= due:
                    due, share = time.monotonic() + _SAY_EVERY, min(99, 50 * len(steps) // count)
                    cache.log.warning("installing %d packages: %d%%", count, share)
        finally:
            process.kill()
    if size is None:
        if shutil.disk_usage(work).free < 16 << 20:
            raise BuildError(f"the disk that holds {cache.folder()} is full")
        raise BuildError("\n  ".join(["mmdebstrap failed in its guest:", *lines]))
    return size


def _make_initramfs(work: Path, busybox: Path, modules: Sequence[Path]) -> None:
    for name in ("bin", "modules", "root"):
        (work / "first" / name).mkdir(parents=True)
    shutil.copy(busybox, work / "first")
    for module in modules:
        shutil.copy(module, work / "first/modules")
    (work / "first/init").write_text(_INIT)
    initramfs.pack(work / "first", work / "initramfs")


def _qemu(booted: Path, arch: Arch, *, is_emulated: bool, has_network: bool) -> list[str]:
    """With one CPU, since dpkg does one thing at a time."""
    board = arch.board
    arguments = [*board.arguments, "loglevel=0"]
    if is_emulated:  # A later QEMU is only a little slower with those for QEMU 7.
        arguments += [*board.emulated_arguments, *kernel.EMULATED, *board.qemu_7_arguments]
    options = ["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-m", "2G"]
    options += ["-machine", f"{board.type},{board.options}", "-sandbox", qemu.SECCOMP]
    options += ["-accel", "tcg" if is_emulated else "kvm"]
    options += ["-cpu", board.emulated_cpu if is_emulated else "host"]
    options += ["-serial", "stdio", "-initrd", "initramfs"]
    options += ["-append", " ".join(arguments), "-kernel", str(booted.absolute())]
    for disk in ("disk", "tar"):
        options += ["-drive", f"if=virtio,format=raw,cache=unsafe,werror=report,file={disk}"]
    if has_network:
        options += ["-netdev", "user,id=nic,ipv6=off"]
        options += ["-device", "virtio-net-pci,netdev=nic,romfile="]
    return programs.tied_to_parent([qemu.find(arch), *options])
