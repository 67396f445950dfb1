"""Certificates in PEM and DER, with the little of ASN.1 that a subject and a keystore need."""

import re
from binascii import a2b_base64, b2a_base64
from contextlib import suppress
from hashlib import sha1

# p11-kit puts a comment with its name before each.
_PEM = rb"(?m)(?:^# .*\n)?-----BEGIN [A-Z ]*CERTIFICATE-----([^-]{1,65536})-----END [A-Z ]+-+\r?\n?"


def decode(pem: bytes) -> list[bytes]:
    """In DER. Whatever is no certificate is left out."""
    certificates = []
    for text in re.findall(_PEM, pem):
        with suppress(ValueError, IndexError):
            subject_hash(certificate := wrap(0x30, split(a2b_base64(text))[0]))
            certificates.append(certificate)
    return certificates


def without(pem: bytes, certificates: list[bytes]) -> bytes:
    # Whole groups of three bytes, whose base64 is the same whatever trust settings follow them.
    starts = tuple(b2a_base64(one[: len(one) // 3 * 3], newline=False) for one in certificates)
    return re.sub(_PEM, lambda m: b"" if b"".join(m[1].split()).startswith(starts) else m[0], pem)


def wrap(tag: int, *contents: bytes) -> bytes:
    """One value in DER."""
    size = len(body := b"".join(contents))
    long = size.to_bytes((size.bit_length() + 7) // 8)
    return bytes([tag, size] if size < 128 else [tag, 128 + len(long), *long]) + body


def split(data: bytes) -> list[bytes]:
    """The contents of the values that follow one another in `data`."""
    contents, at = [], 0
    while at + 2 <= len(data):
        size, start = data[at + 1], at + 2
        if size > 127:
            size, start = int.from_bytes(data[start : start + size - 128]), start + size - 128
        contents.append(data[start : start + size])
        at = start + size
    return contents


def subject_hash(certificate: bytes) -> str:
    """The name by which OpenSSL looks for it in a folder. Raises if it is no certificate."""
    signed = split(split(certificate)[0])[0]
    subject = split(signed)[5 if signed[0] == 0xA0 else 4]  # The version is optional.
    canonical = b""
    for part in split(subject):
        pairs = [(oid, b" ".join(text.lower().split())) for oid, text in map(split, split(part))]
        canonical += wrap(0x31, *sorted(wrap(0x30, wrap(6, o), wrap(12, t)) for o, t in pairs))
    return sha1(canonical).digest()[3::-1].hex()
