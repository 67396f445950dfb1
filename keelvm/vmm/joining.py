"""Giving QEMU a layered image as one disk, by a VMDK descriptor that lists its parts.

QEMU will not save a machine while a VMDK is open. So the disk is a raw node above the VMDK, and for
the time of a save that node rests on an empty one of the same size.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from keelvm_build import layered

from .machine import VmmError, layer_file
from .qmp import Monitor

_SECTOR = 512
_HEAD = '# Disk DescriptorFile\nversion=1\nCID=fffffffe\nparentCID=ffffffff\ncreateType="monolithicFlat"\n'  # noqa: E501


class JoinedDisk:
    """`node` is the name for its device. The descriptor is written anew, since it names files."""

    def __init__(self, node: str, name: str, parts: Sequence[layered.Part]) -> None:
        self._node = node
        lines = []
        for layer, start, size in parts:
            file = layer_file(layer) if layer else name
            if not Path(file).exists() or Path(file).stat().st_size < start + size:
                raise VmmError(f"the image is damaged: {file} is missing or truncated")
            lines.append(f'RW {size // _SECTOR} FLAT "{file}" {start // _SECTOR}\n')
        (descriptor := Path(f"{name}.vmdk")).write_text(_HEAD + "".join(lines))
        file_node = {"driver": "file", "filename": descriptor.name}
        self._full = _node(f"{node}-parts", "vmdk", file=file_node)
        self._empty = _node(f"{node}-empty", "null-co", size=sum(part.size for part in parts))

    def options(self) -> list[tuple[str, str]]:
        return [("-blockdev", json.dumps(node)) for node in (self._full, self._top(self._full))]

    async def close(self, monitor: Monitor) -> None:
        """The guest is frozen until `open`."""
        await self._rest_on(monitor, self._empty, self._full)

    async def open(self, monitor: Monitor) -> None:
        await self._rest_on(monitor, self._full, self._empty)

    async def _rest_on(
        self, monitor: Monitor, new: dict[str, object], old: dict[str, object]
    ) -> None:
        """It can be called again after a failure at any step."""
        nodes = await monitor.call("query-named-block-nodes", {"flat": True})
        names = {node["node-name"] for node in nodes}
        if new["node-name"] not in names:
            await monitor.call("blockdev-add", new)
        if old["node-name"] in names:
            await monitor.call("blockdev-reopen", {"options": [self._top(new)]})
            await monitor.call("blockdev-del", {"node-name": old["node-name"]})

    def _top(self, below: dict[str, object]) -> dict[str, object]:
        return _node(self._node, "raw", file=below["node-name"])


def _node(name: str, driver: str, **options: object) -> dict[str, object]:
    return {"node-name": name, "driver": driver, "read-only": True, **options}
