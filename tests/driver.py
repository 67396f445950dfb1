"""A guest's vsock driver, played against the device's rings in a file in memory."""

import ctypes
import mmap
import select
import socket
import struct

from keelvm import linux
from keelvm.vmm.vhost.memory import Mapped, Memory, Region, Traced
from keelvm.vmm.vhost.rings import Ring
from keelvm.vmm.vhost.streams import Op
from keelvm.vmm.vhost.switch import HEADER, Switch

SIZE, SLOT = 16, 1 << 17
TABLES = 1 << 16  # The two rings lie below this, and their buffers above.


class Driver:
    def __init__(self, is_traced=False):
        with open(linux.memfd_create("ram"), "r+b") as file:
            file.truncate(size := TABLES + 2 * SIZE * SLOT)
            self.ram, memory = mmap.mmap(file.fileno(), 0), Memory()
            memory.access, memory.regions = Mapped([file.fileno()]), [Region(0, size, 0, 0)]
        self.own_memory = open("/proc/self/mem", "r+b", buffering=0)  # noqa: SIM115
        if is_traced:
            address = ctypes.addressof(ctypes.c_char.from_buffer(self.ram))
            memory.access = Traced(self.own_memory.fileno(), address)
        self.rings = [Ring(memory, device_writes=writes) for writes in (True, False)]
        for index, ring in enumerate(self.rings):
            ring.size, ring.addresses = SIZE, tuple(index * 4096 + at for at in (0, 1024, 2048))
            ring.start()
        self.poll = select.epoll()
        self.switch = Switch(self.poll, *self.rings)
        self.offered, self.taken, self.hosts = [0, 0], 0, []
        for _ in range(SIZE):
            self.offer_receive_buffer()

    def offer(self, ring, *descriptors):
        for slot, fields in descriptors:
            struct.pack_into("<QIHH", self.ram, ring * 4096 + 16 * slot, *fields)
        available = ring * 4096 + 2048
        struct.pack_into(
            "<H", self.ram, available + 4 + 2 * (self.offered[ring] % SIZE), descriptors[0][0]
        )
        self.offered[ring] += 1
        struct.pack_into("<H", self.ram, available + 2, self.offered[ring] & 0xFFFF)

    def offer_receive_buffer(self):
        slot = self.offered[0] % SIZE
        self.offer(0, (slot, (TABLES + slot * SLOT, 4096, 2, 0)))

    def send(self, port, op, data=b"", *, flags=0, buffer=1 << 16, forwarded=0, length=None):
        """In three descriptors, with the header split, as a driver may."""
        length = len(data) if length is None else length
        packet = HEADER.pack(3, 2, 2024, port, length, 1, op, flags, buffer, forwarded) + data
        at = TABLES + SIZE * SLOT
        self.ram[at : at + len(packet)] = packet
        parts = [(at, 10, 1, 1), (at + 10, 34, 1, 2), (at + 44, len(data), 0, 0)]
        self.offer(1, *enumerate(parts))
        self.switch.process_rings()

    def receive(self):
        """(port, op, forwarded, data) of all that the device has to give."""
        packets = []
        while True:
            for fd, _ in self.poll.poll(0):
                self.switch.on_host_ready(fd)
            self.switch.process_rings()
            used = struct.unpack_from("<H", self.ram, 1024 + 2)[0]
            if used == self.taken & 0xFFFF:
                return packets
            at = TABLES + self.taken % SIZE * SLOT
            _, _, port, _, length, _, op, _, _, forwarded = HEADER.unpack_from(self.ram, at)
            packets.append((port, op, forwarded, bytes(self.ram[at + 44 : at + 44 + length])))
            self.taken += 1
            self.offer_receive_buffer()

    def dial(self, line=b"CONNECT 2024\n"):
        host, device = socket.socketpair()
        self.hosts.append(host)
        self.switch.add(device)
        host.sendall(line)
        return host

    def connect(self):
        host = self.dial()
        [(port, op, _, _)] = self.receive()
        assert op == Op.REQUEST
        self.send(port, Op.RESPONSE)
        assert host.recv(32) == b"OK %d\n" % port
        return host, port

    def close(self):
        self.switch.drop_all()
        for thing in (self.poll, self.own_memory, *self.hosts):
            thing.close()
