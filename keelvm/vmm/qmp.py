"""QEMU's control protocol: JSON, a line at a time."""

import json
import socket
from typing import Any

import anyio

from vsock_rpc.internal import Socket

from .machine import VmmError, VmmRefused


class Monitor:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = Socket(sock)
        self._buffer = b""
        self._count = 0
        self._lock = anyio.Lock()
        self.deleted: set[str] = set()  # Devices that the guest has let go of.

    async def call(self, command: str, arguments: Any = None, fd: int | None = None) -> Any:
        async with self._lock:
            self._count += 1
            request = {"execute": command, "arguments": arguments or {}, "id": self._count}
            line = json.dumps(request).encode() + b"\n"
            socket.send_fds(self._socket.raw, [line], [] if fd is None else [fd])
            while (message := await self._receive()).get("id") != self._count:
                if message.get("event") == "DEVICE_DELETED":
                    self.deleted.add(message["data"].get("device"))
        if "error" in message:
            raise VmmRefused(f"QEMU refused {command}: {message['error']['desc']}")
        return message["return"]

    async def _receive(self) -> Any:
        while b"\n" not in self._buffer:
            if not (data := await self._socket.receive()):
                raise VmmError("QEMU has ended")
            self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        return json.loads(line)
