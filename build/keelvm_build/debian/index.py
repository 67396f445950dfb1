"""Debian's signed lists of packages, and which packages a set of them needs."""

import email.utils
import hashlib
import lzma
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import pysequoia

from .. import cache
from ..architectures import Arch
from ..host.files import atomic_write
from ..host.tools import BuildError
from . import sources, transfer
from .sources import Source, without_login
from .transfer import Missing, Wanted

KEYS = Path(__file__).with_name("keys.asc")

_FRESH = 600  # Seconds for which the parts of one first run share a list.
_MAX_RELEASE = 8 << 20
_RANKS = {
    "required": 0,
    "important": 1,
    "standard": 2,
}  # Of several providers, apt takes the first.
_NAME = r"[a-z0-9][a-z0-9+.-]*"

_lock = threading.Lock()


class Package(NamedTuple):
    url: str  # Of its archive.
    text: str  # Its paragraph in the list.

    def field(self, name: str) -> str:
        return _field(self.text, name)

    @property
    def name(self) -> str:
        return self.field("Package")

    @property
    def file_name(self) -> str:
        return self.field("Filename").rpartition("/")[2]

    @property
    def wanted(self) -> Wanted:
        url = f"{self.url}/{quote(self.field('Filename'))}"
        return Wanted(url, int(self.field("Size")), self.field("SHA256"))

    def needs(self) -> list[list[str]]:
        """The package's dependencies, each as a list of alternatives. Versions are ignored."""
        groups = f"{self.field('Pre-Depends')},{self.field('Depends')}".split(",")
        return [re.findall(rf"(?:^|\|)\s*({_NAME})", group) for group in groups if group]

    def provides(self) -> list[str]:
        return [self.name, *re.findall(rf"(?:^|,)\s*({_NAME})", self.field("Provides"))]


class Index:
    def __init__(self, arch: Arch) -> None:
        self.lines: list[str] = []  # The sources that were found, as apt takes them.
        self._versions: dict[str, list[Package]] = {}
        for source in sources.chosen():
            with _lock:
                found = _lists(source, arch)
            for url, component, path in found:
                self.lines.append(f"deb {url} {source.suite} {component}")
                for text in filter(None, lzma.decompress(path.read_bytes()).decode().split("\n\n")):
                    name = text[len("Package: ") : text.find("\n")]
                    self._versions.setdefault(name, []).append(Package(url, text))

    @property
    def has_security_fixes(self) -> bool:
        return any(line.split()[2].endswith("-security") for line in self.lines)

    def get(self, wanted: str) -> Package:
        """Find a package by NAME or NAME=VERSION, or by a name that only one package provides."""
        name, _, version = wanted.partition("=")
        found = self._versions.get(name) or self._providers(name)
        if len(names := sorted({one.name for one in found})) > 1:
            raise BuildError(f"{name} stands for several packages: {', '.join(names[:10])}")
        if not (found := [one for one in found if version in ("", one.field("Version"))]):
            raise BuildError(f"Debian 13 has no package {wanted}")
        newest, *others = found
        for other in others:
            newest = other if is_older(newest.field("Version"), other.field("Version")) else newest
        return newest

    def essential(self) -> list[str]:
        every = self._versions.items()
        return [name for name, found in every if "\nEssential: yes" in found[0].text]

    def closure(self, names: Iterable[str], follows: Callable[[str], bool] = bool) -> list[Package]:
        """Those, and what they depend on as far as its name `follows`."""
        chosen: dict[str, Package] = {}
        provided: set[str] = set()
        needs: list[list[str]] = []

        def add(package: Package) -> None:
            chosen[package.name] = package
            provided.update(package.provides())
            needs.extend(group for group in package.needs() if follows(group[0]))

        for name in names:
            add(self.get(name))
        while needs:
            # What leaves no choice comes first, since it may settle a choice.
            group = min(needs, key=lambda group: (len(group) > 1, group[0] not in self._versions))
            needs.remove(group)
            real = next((name for name in group if name in self._versions), None)
            if provided.isdisjoint(group) or (group == [real] and real not in chosen):
                others = (one.name for name in group for one in self._providers(name))
                add(self.get(real or next(others, group[0])))
        return list(chosen.values())

    def _providers(self, name: str) -> list[Package]:
        every = (one for found in self._versions.values() for one in found)
        found = (one for one in every if name in one.text and name in one.provides())
        return sorted(found, key=lambda one: _RANKS.get(one.field("Priority"), len(_RANKS)))


def is_older(one: str, other: str) -> bool:
    """By Debian's order of versions."""
    for ours, theirs in zip(_version_parts(one), _version_parts(other), strict=True):
        for a, b in zip_longest(ours, theirs, fillvalue=((0,), 0)):
            if a != b:
                return a < b
    return False


def _version_parts(version: str) -> Iterator[list[tuple[tuple[int, ...], int]]]:
    epoch, _, rest = version.partition(":") if ":" in version else ("0", "", version)
    upstream, _, revision = rest.rpartition("-") if "-" in rest else (rest, "", "")

    def weights(text: str) -> tuple[int, ...]:
        """A tilde comes before the end, and letters before all other signs."""
        return (*(-1 if c == "~" else ord(c) + 256 * (not c.isalpha()) for c in text), 0)

    for part in (epoch, upstream, revision):
        yield [(weights(text), int(n or 0)) for text, n in re.findall(r"(\D*)(\d*)", part)]


def _lists(source: Source, arch: Arch) -> list[tuple[str, str, Path]]:
    """The archive's URL, with each component and its list of packages."""
    problem = BuildError(f"{sources.VARIABLE} has no URL for {source.suite}")
    for url in source.urls:
        try:
            release = _release(top := f"{url}/dists/{source.suite}", source.suite)
        except Missing as error:
            problem = error
            continue
        if _field(release, "NotAutomatic") == "yes":  # As backports, which apt takes only by name.
            return []
        paths = [_list(release, top, f"{one}/binary-{arch.name}") for one in source.components]
        return [(url, *pair) for pair in zip(source.components, paths, strict=True)]
    if not source.is_optional:
        raise problem
    cache.log.warning(
        "found no %s at %s, so its fixes are left out. To keep them, "
        "set that variable to the path of a sources.list file that names every suite",
        *(source.suite, sources.VARIABLE),
    )
    return []


def _list(release: str, top: str, folder: str) -> Path:
    name = f"{folder}/Packages.xz"
    if not (found := re.search(rf"(?m)^ ([0-9a-f]{{64}}) +(\d+) {re.escape(name)}$", release)):
        raise BuildError(f"{without_login(top)} has no {name}")
    plain, title = Wanted(f"{top}/{name}", int(found[2]), found[1]), "Debian's list of packages"
    # By its name, it may be newer by now than the release that we or a proxy have kept.
    with suppress(Missing):
        if _field(release, "Acquire-By-Hash") == "yes":
            by_hash = plain._replace(url=f"{top}/{folder}/by-hash/SHA256/{plain.sha256}")
            return transfer.fetch([by_hash], title)[0]
    return transfer.fetch([plain], title)[0]


def _release(top: str, suite: str) -> str:
    """What Debian has signed of its InRelease file."""
    url = f"{top}/InRelease"
    kept = transfer.folder() / f"InRelease-{hashlib.sha256(url.encode()).hexdigest()[:16]}"
    is_kept = kept.exists() and 0 <= time.time() - kept.stat().st_mtime < _FRESH
    signed = kept.read_bytes() if is_kept else transfer.read(url, _MAX_RELEASE)
    armored = KEYS.read_bytes()
    keys = pysequoia.Cert.split_bytes(armored[armored.index(b"-----") :])
    try:
        text = (pysequoia.verify(signed, lambda _: keys).bytes or b"").decode()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise BuildError(f"{without_login(url)} is not signed by Debian: {reason}") from None
    if suite not in (_field(text, "Codename"), _field(text, "Suite")):
        raise BuildError(f"{without_login(url)} is for {_field(text, 'Codename')}, not {suite}")
    until = _field(text, "Valid-Until")
    if until and email.utils.parsedate_to_datetime(until).timestamp() < time.time():
        raise BuildError(
            f"{without_login(url)} expired on {until}: the mirror or our clock is wrong"
        )
    if not is_kept:
        with atomic_write(kept) as draft:
            draft.write_bytes(signed)
    return text


def _field(text: str, name: str) -> str:
    return found[1].strip() if (found := re.search(rf"(?m)^{name}:(.*)", text)) else ""
