"""Java's `cacerts` files. Java reads no PEM, and announces on stderr a variable that moves them.

A store comes from the guest. It is changed only if all of it is understood: a JKS of certificates
with Java's usual password, or a PKCS12 with none, as JDKs have from 18 on.
"""

from hashlib import sha1

from .certificates import split, wrap

_MARK = "keelvm-"  # Starts the alias of each entry of ours.
_JKS = bytes.fromhex("feedfeed 00000002")
_JKS_CERTIFICATE = b"\0\0\0\2"
_JKS_SALT = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"
# Object identifiers, from PKCS #7, #9 and #12.
_DATA = bytes.fromhex("0609 2a864886f70d010701")
_CERT_BAG = bytes.fromhex("060b 2a864886f70d010c0a0103")
_X509 = bytes.fromhex("060a 2a864886f70d01091601")
_FRIENDLY_NAME = bytes.fromhex("0609 2a864886f70d010914")
# Oracle's attribute for a certificate that is trusted, here for any use.
_TRUSTED = bytes.fromhex("3016 060c 6086480186f966adca7b0101 3106 0604551d2500")


def edit(store: bytes, wanted: list[bytes], drop: list[bytes]) -> bytes:
    """Make `wanted` our entries, and take `drop` out under any alias."""
    is_jks = store.startswith(_JKS)
    entries = _jks_entries(store) if is_jks else _bags(store)
    if entries is None:
        return store
    mark = b"\0\x17" + _MARK.encode() if is_jks else _MARK.encode("utf-16-be")
    kept = [
        entry
        for entry in entries
        if any(one in entry for one in wanted)
        or not (mark in entry or any(one in entry for one in drop))
    ]
    for one in wanted:
        if not any(one in entry for entry in kept):
            alias = _MARK + sha1(one).hexdigest()[:16]
            kept.append(_jks_entry(alias, one) if is_jks else _bag(alias, one))
    return _jks(kept) if is_jks else _pkcs12(kept)


def _jks_entries(store: bytes) -> list[bytes] | None:
    entries, at = [], 12
    while at < len(store) - 20 and store.startswith(_JKS_CERTIFICATE, at):
        size = at + 21 + int.from_bytes(store[at + 4 : at + 6])  # After the alias, date and type.
        end = size + 4 + int.from_bytes(store[size : size + 4])
        entries.append(store[at:end])
        at = end
    return entries if _jks(entries) == store else None


def _jks_entry(alias: str, certificate: bytes) -> bytes:
    head = _JKS_CERTIFICATE + len(alias).to_bytes(2) + alias.encode() + bytes(8)
    return head + b"\0\5X.509" + len(certificate).to_bytes(4) + certificate


def _jks(entries: list[bytes]) -> bytes:
    body = b"".join([_JKS, len(entries).to_bytes(4), *entries])
    return body + sha1(_JKS_SALT + body).digest()


def _bags(store: bytes) -> list[bytes] | None:
    bags = split(store[store.find(_CERT_BAG) - 4 :])  # They run to the end.
    return bags if _pkcs12(bags) == store else None


def _bag(alias: str, certificate: bytes) -> bytes:
    value = wrap(0xA0, wrap(0x30, _X509, wrap(0xA0, wrap(4, certificate))))
    name = wrap(0x30, _FRIENDLY_NAME, wrap(0x31, wrap(0x1E, alias.encode("utf-16-be"))))
    return _CERT_BAG + value + wrap(0x31, _TRUSTED, name)


def _pkcs12(bags: list[bytes]) -> bytes:
    content = b"".join(wrap(0x30, bag) for bag in bags)
    for _ in range(2):
        content = wrap(0x30, _DATA, wrap(0xA0, wrap(4, wrap(0x30, content))))
    return wrap(0x30, b"\2\1\3", content)
