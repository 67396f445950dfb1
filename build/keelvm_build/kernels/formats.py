"""From a kernel as it is shipped to the form that both VMMs boot directly.

On amd64 that is an ELF file, and on arm64 an uncompressed Image.
"""

import io
import struct
import tempfile

from .. import architectures, compression
from ..architectures import AMD64, ARM64, Arch
from ..host.tools import BuildError


def bootable(shipped: bytes, arch: Arch, title: str) -> bytes:
    try:
        kernel = _unpacked(shipped)
    except (BuildError, struct.error) as error:
        raise BuildError(f"{title} is truncated, or packed in an unknown way: {error}") from None
    is_image, elf = kernel[0x38:0x3C] == b"ARM\x64", architectures.of_elf(kernel[:20])
    if (found := ARM64.name if is_image else elf) and found != arch.name:
        arch.refuse(f"the kernel {title}", found)
    is_whole_header = len(kernel) >= 64
    if not (is_whole_header and (kernel[:5] == b"\x7fELF\x02" if arch is AMD64 else is_image)):
        raise BuildError(f"{title} is not {arch.kernel_formats} for {arch.name}")
    if (_end_of_image(kernel) if is_image else _end_of_elf(kernel)) > len(kernel):
        raise BuildError(f"{title} is truncated")
    return kernel


def _unpacked(shipped: bytes) -> bytes:
    if shipped[0x202:0x206] == b"HdrS":  # A bzImage. A size follows its payload, but not gzip's.
        start, length = struct.unpack_from("<II", shipped, 0x248)
        start += (shipped[0x1F1] + 1) * 512
        payload = shipped[start : start + length]
        return _decompress(payload if payload.startswith(compression.GZIP) else payload[:-4])
    if shipped[4:8] == b"zimg":  # An EFI program that would unpack the Image itself.
        start, length = struct.unpack_from("<II", shipped, 8)
        return _decompress(shipped[start : start + length])
    return _decompress(shipped) if shipped.startswith(compression.GZIP) else shipped


def _decompress(packed: bytes) -> bytes:
    with tempfile.TemporaryFile() as plain:
        compression.unpack(io.BufferedReader(io.BytesIO(packed)), plain)
        plain.seek(0)
        return plain.read()


def _end_of_elf(kernel: bytes) -> int:
    return _number(kernel, 40, 8)  # The section table comes last.


def _end_of_image(kernel: bytes) -> int:
    """Where an arm64 kernel ends. Only an EFI program says so, in its last section's header."""
    if not kernel.startswith(b"MZ"):
        return 0
    header = _number(kernel, 0x3C, 4)
    count, optional = _number(kernel, header + 6, 2), _number(kernel, header + 20, 2)
    last = header + 24 + optional + 40 * (count - 1)
    return max(last + 40, _number(kernel, last + 16, 4) + _number(kernel, last + 20, 4))


def _number(data: bytes, start: int, size: int) -> int:
    return int.from_bytes(data[start : start + size], "little")
