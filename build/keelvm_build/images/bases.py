"""The images that keelvm makes from Debian's packages: what is in each, and how it is set up.

A base's options are its key in the cache, so any change to them has every user build it again.
"""

import os
from pathlib import Path
from typing import NamedTuple

from harness_loader.image import Defaults


class Base(NamedTuple):
    name: str
    options: list[str]  # For mmdebstrap.
    last_options: list[str] = []  # These follow a user's packages and set-up script.
    defaults: Defaults = Defaults()

    @property
    def entry(self) -> str:
        """Its name in the cache."""
        return f"{self.name}_image"


_PACKAGES = "bash,ca-certificates,coreutils,curl,git,less,mount,netbase,passwd,procps,python3,sudo"
_ADD_USER = """set -e
chroot "$1" useradd --create-home --shell /bin/bash --groups sudo user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > "$1/etc/sudoers.d/user"
chmod 440 "$1/etc/sudoers.d/user"
"""

MINIMAL = Base(
    "minimal",
    [
        "--variant=apt",
        f"--include={_PACKAGES}",
        f"--customize-hook={_ADD_USER}",
        "--dpkgopt=path-exclude=/usr/share/man/*",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
    ],
)

_TOOLS = (
    "adduser,file,gcc,iproute2,jq,libc6-dev,make,nodejs,npm,openssh-client,patch,python-is-python3,"
    "python3-dev,python3-pip,python3-venv,ripgrep,rsync,unzip,wget,xz-utils"
)
# In files, since sudo drops variables.
_CONFIGURE_INSTALLERS = r"""set -e
echo 'debconf debconf/frontend select Noninteractive' | chroot "$1" debconf-set-selections
cd "$1"
cat > etc/apt/apt.conf.d/90keelvm <<'END'
// No one is there to answer a question.
APT::Get::Assume-Yes "true";
DPkg::Options { "--force-confdef"; "--force-confold"; };
Acquire::Languages "none";

// pip refuses to replace a package that has no RECORD of its files, and Debian's have none.
// Given an empty one, it leaves Debian's copy alone and puts its own in front, in /usr/local.
DPkg::Pre-Invoke { "find /usr/lib/python3/dist-packages -maxdepth 2 -name RECORD -empty -delete || true"; };
DPkg::Post-Invoke { "find /usr/lib/python3/dist-packages -maxdepth 1 -name '*.dist-info' -exec touch {}/RECORD ';' || true"; };
END
for info in usr/lib/python3/dist-packages/*.dist-info; do touch "$info/RECORD"; done
printf '[global]\nroot-user-action = ignore\n' > etc/pip.conf
echo 'update-notifier=false' >> etc/npmrc
# Some packages fail to install without these.
mkdir -p usr/share/man/man1 usr/share/man/man7
"""  # noqa: E501
# mmdebstrap leaves the mirror that it used, which a guest may not reach or be meant to know.
_FINISH = """set -e
cd "$1"
rm -f etc/apt/sources.list etc/apt/sources.list.d/0000*
sed '/^#/d; s/^Components:.*/Components: main/' usr/share/doc/apt/examples/debian.sources \
    > etc/apt/sources.list.d/debian.sources
sed -i /force-unsafe-io/d etc/dpkg/dpkg.cfg.d/99mmdebstrap
"""
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

DEFAULT = Base(
    "default",
    [
        *MINIMAL.options,
        f"--include={_TOOLS}",
        "--dpkgopt=path-exclude=/usr/lib/python3*/EXTERNALLY-MANAGED",
        "--dpkgopt=force-unsafe-io",  # Only for the build, which it spares an fsync for each file.
        f"--customize-hook={_CONFIGURE_INSTALLERS}",
    ],
    [f"--customize-hook={_FINISH}"],
    # pip puts the programs that `user` installs there. It is last, so they replace none of root's.
    Defaults({"PATH": f"{_PATH}:/home/user/.local/bin"}),
)

_DESKTOP = (
    "adwaita-icon-theme,chromium,dbus-x11,librsvg2-common,mousepad,thunar,xdg-utils,"
    "xfce4-panel,xfce4-session,xfce4-settings,xfce4-terminal,xfdesktop4,xfwm4,"
    "fonts-dejavu-core,fonts-liberation,fonts-noto-cjk,fonts-noto-color-emoji,fonts-noto-core,"
    "python3-xlib,tigervnc-standalone-server,x11-utils,x11-xserver-utils,xclip,xdotool"
)
_FOR_E2B = "libgtk-3-bin,net-tools,novnc,scrot,x11vnc,xvfb"  # What the e2b-desktop SDK runs.

DESKTOP = Base(
    "desktop",
    [
        *DEFAULT.options,
        f"--include={_DESKTOP},{_FOR_E2B}",
        f"--customize-hook={Path(__file__).with_name('desktop.sh').read_text()}",
    ],
    DEFAULT.last_options,
    Defaults(DEFAULT.defaults.env | {"DISPLAY": ":0"}),
)

# The guest in which a Dockerfile is built. No sandbox can name it.
BUILDER = Base(
    "builder",
    [
        "--variant=essential",
        "--include=ca-certificates,git,jq,mount,runc,xz-utils",
        "--dpkgopt=path-exclude=/usr/share/man/*",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
        "--dpkgopt=force-unsafe-io",
    ],
)

BY_NAME = {base.name: base for base in (DEFAULT, MINIMAL, DESKTOP)}
ALL = (*BY_NAME.values(), BUILDER)


def named(image: str | os.PathLike[str]) -> Base | None:
    """The base that a sandbox's `image` option names. No file can pose as one."""
    return BY_NAME.get(image) if isinstance(image, str) else None
