"""A file past 4 GiB, which also takes each direction's vsock credit counters past 2**32."""

import subprocess
import sys
import zlib

import pytest

from tests.support import service_status

SIZE = (4 << 30) + (8 << 20)

# In a process of its own, so that its peak memory is the client's alone.
CLIENT = """
import sys, zlib, vsock_rpc
address, direction, path, size = sys.argv[1:]
block, crc = bytes(range(256)) * 4096, 0
with vsock_rpc.connect(address) as guest:
    if direction == "in":
        guest.files.write(path, (block for _ in range(int(size) >> 20)))
    else:
        for piece in guest.files.stream(path):
            crc = zlib.crc32(piece, crc)
print(crc, open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


@pytest.fixture
def address(privileged):
    return privileged


@pytest.mark.huge
@pytest.mark.timeout(1200)
def test_it_goes_in_and_out_with_flat_memory_at_both_ends(guest, address, work):
    def transfer(direction):
        command = [sys.executable, "-c", CLIENT, address, direction, f"{work}/f", str(SIZE)]
        crc, peak = map(int, subprocess.check_output(command).split())
        assert peak << 10 < 100 << 20
        return crc

    guest.files.write("/proc/1/clear_refs", "5")  # Resets the peak.
    before = service_status(guest, "VmHWM")
    transfer("in")
    assert guest.files.stat(f"{work}/f").size == SIZE
    expected = 0
    for _ in range(SIZE >> 20):
        expected = zlib.crc32(bytes(range(256)) * 4096, expected)
    assert transfer("out") == expected
    # Holes in its heap take up to about 20 MiB, whatever the file's size.
    assert service_status(guest, "VmHWM") - before < 32 << 20
    guest.files.remove(f"{work}/f")
