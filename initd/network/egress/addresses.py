"""An address for each name, so that a connection tells which name its program asked for."""

import os
from collections.abc import Iterable

NETWORK = "198.19.0.0/16"
MAX_NAMES = 4096  # Besides those that are pinned.


class Addresses:
    """Past the limit, the name that was asked for longest ago is forgotten.

    Addresses are given out in turn, so a forgotten one stays unused for as long as it can. The
    turn starts anywhere, so one that a disk has kept from an earlier boot is hardly ever in use.
    """

    def __init__(self) -> None:
        self.pinned: dict[str, str] = {}  # Never forgotten, since /etc/hosts has them.
        self._recent: dict[str, str] = {}  # Oldest first.
        self._names: dict[str, str] = {}
        self._turn = int.from_bytes(os.urandom(2))

    def of(self, name: str) -> str:
        if name in self.pinned:
            return self.pinned[name]
        address = self._recent[name] = self._take(name)
        while len(self._recent) > MAX_NAMES:
            del self._names[self._recent.pop(next(iter(self._recent)))]
        return address

    def name_at(self, address: str) -> str | None:
        return self._names.get(address)

    def pin(self, names: Iterable[str]) -> None:
        """In place of those before. No name's address changes."""
        self._recent |= self.pinned
        self.pinned = {name: self._take(name) for name in dict.fromkeys(names)}

    def _take(self, name: str) -> str:
        address = self._recent.pop(name, None)
        while address is None:
            self._turn += 1
            high, low = divmod(self._turn % (256 * 254), 254)  # Some programs shun .0 and .255.
            if (free := f"198.19.{high}.{low + 1}") not in self._names:
                address, self._names[free] = free, name
        return address
