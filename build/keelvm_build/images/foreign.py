"""Installing Debian's packages for another architecture than the host's.

Their scripts have to run, and on the host that would take a binfmt handler, which is set for the
whole machine. So the host only downloads them, and mmdebstrap runs in an emulated guest.
"""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from .. import cache, debian, ext4, initramfs
from ..architectures import Arch
from ..host import tools
from ..host.tools import BuildError
from ..kernels import kernel

SCRIPT = "/setup"  # Where the guest has the user's script.

_DISK_SIZE = 64 << 30  # Both are sparse.
_SHOWN_LINES = 15
# mmdebstrap solves twice: for the essential packages, and for the rest.
_DOWNLOAD = """set -e
export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
get() { apt-get -o APT::Sandbox::User="$(id -un)" --yes --download-only install "$@"; }
get '?essential' apt
get '?essential' apt $KEELVM_PACKAGES
"""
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
cat /etc/apt/sources.list /etc/apt/sources.list.d/* 2> /dev/null | {command} 2>&1 &&
    dd if=/root.tar of=/dev/vdb bs=1M conv=fsync status=none &&
    echo "keelvm: wrote $(stat -c %s /root.tar) bytes"
busybox reboot -f
"""
_USE_DOWNLOADS = """set -e
mkdir -p "$1/var/lib/apt/lists" "$1/var/cache/apt/archives"
mv /var/lib/apt/lists/*_* "$1/var/lib/apt/lists"
mv /var/cache/apt/archives/*.deb "$1/var/cache/apt/archives"
"""


def bootstrap(options: Sequence[str], tar: Path, script: Path | None, arch: Arch) -> None:
    """As `debian.bootstrap`. The guest has a network only if there is a script to use it."""
    tools.find(arch.qemu)  # Before the download.
    booted = kernel.debian_kernel(arch)
    with cache.scratch() as work:
        _download(options, root := work / "root", arch)
        command = ["mmdebstrap", "--mode=root", "--skip=update", f"--setup-hook={_USE_DOWNLOADS}"]
        command += [*options, debian.SUITE, "/root.tar", "-"]
        (root / "install").write_text(_INSTALL.format(command=shlex.join(command)))
        if script:
            shutil.copyfile(script, root / SCRIPT.lstrip("/"))
        _make_initramfs(work, root / "usr/bin/busybox", booted.modules)
        for disk in (work / "disk", tar):
            disk.touch()
            os.truncate(disk, _DISK_SIZE)
        tools.run([*ext4.mke2fs(), "-d", root, work / "disk"])
        (work / "tar").symlink_to(tar.absolute())  # A name that needs no quoting.
        cache.log.warning("installing Debian's packages in an emulated %s guest", arch.name)
        said = tools.run(_qemu(booted.file, arch, has_network=bool(script)), cwd=work, title="QEMU")
    if not (sizes := re.findall(rb"keelvm: wrote (\d+) bytes", said)):
        lines = said.decode(errors="replace").splitlines()[-_SHOWN_LINES:]
        raise BuildError("\n  ".join([f"mmdebstrap failed in the {arch.name} guest:", *lines]))
    os.truncate(tar, min(int(sizes[-1]), _DISK_SIZE))


def _download(options: Sequence[str], root: Path, arch: Arch) -> None:
    """Unpack a root that can run mmdebstrap, with apt's lists and all that the options include."""
    included = [
        option.removeprefix("--include=") for option in options if option.startswith("--include=")
    ]
    ours = ["--include=?essential", "--include=apt,busybox-static,mmdebstrap,mount"]
    ours += ["--skip=cleanup", f"--extract-hook={_DOWNLOAD}"]
    env = {"KEELVM_PACKAGES": " ".join(included).replace(",", " ")}
    debian.bootstrap([*debian.ONLY_EXTRACT, *ours], root, env, arch=arch)


def _make_initramfs(work: Path, busybox: Path, modules: Sequence[Path]) -> None:
    for name in ("bin", "modules", "root"):
        (work / "first" / name).mkdir(parents=True)
    shutil.copy(busybox, work / "first")
    for module in modules:
        shutil.copy(module, work / "first/modules")
    (work / "first/init").write_text(_INIT)
    initramfs.pack(work / "first", work / "initramfs")


def _qemu(booted: Path, arch: Arch, *, has_network: bool) -> list[str]:
    """With one CPU, since dpkg does one thing at a time."""
    board = arch.board
    arguments = [*board.arguments, *board.emulated_arguments, *kernel.EMULATED, "loglevel=0"]
    arguments += board.qemu_7_arguments  # A later QEMU is only a little slower with them.
    options = ["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]
    options += ["-machine", f"{board.type},{board.options}", "-accel", "tcg", "-m", "2G"]
    options += ["-cpu", board.emulated_cpu, "-serial", "stdio", "-initrd", "initramfs"]
    options += ["-append", " ".join(arguments), "-kernel", str(booted.absolute())]
    for disk in ("disk", "tar"):
        options += ["-drive", f"if=virtio,format=raw,cache=unsafe,file={disk}"]
    if has_network:
        options += [
            "-netdev",
            "user,id=nic,ipv6=off",
            "-device",
            "virtio-net-pci,netdev=nic,romfile=",
        ]
    return tools.tied_to_parent([tools.find(arch.qemu), *options])
