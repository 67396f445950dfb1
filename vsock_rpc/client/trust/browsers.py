"""What has a browser trust a CA. None of them reads the system's bundle."""

import hashlib
import json
from base64 import b64encode
from contextlib import closing
from tempfile import NamedTemporaryFile

from .certificates import split, wrap

# Chromium, Chrome, Chrome for Testing and Edge each read every file in a folder of their own.
CHROMIUM_POLICIES = [
    f"/etc/{product}/policies/managed/keelvm.json"
    for product in ("opt/chrome", "opt/chrome_for_testing", "opt/edge", "chromium")
]
FIREFOX_POLICIES = "/etc/firefox/policies/policies.json"
# In a home. Chromium's headless shell reads no policy, and only this.
NSS_FOLDER, NSS_FILE = ".pki/nssdb", "cert9.db"

# From PKCS #11, and from NSS's additions to it.
_CLASS, _TOKEN, _PRIVATE, _LABEL, _VALUE, _MODIFIABLE = 0, 1, 2, 3, 0x11, 0x170
_TYPE, _ISSUER, _SERIAL, _SUBJECT, _ID = 0x80, 0x81, 0x82, 0x101, 0x102
_SERVER_AUTH, _CLIENT_AUTH, _CODE_SIGNING, _EMAIL = range(0xCE536358, 0xCE53635C)
_STEP_UP, _SHA1, _MD5 = 0xCE536360, 0xCE5363B4, 0xCE5363B5
_CERTIFICATE, _TRUST, _TRUSTED_CA, _MUST_VERIFY = 1, 0xCE534353, 0xCE534352, 0xCE534353


def chromium_policy(certificates: list[bytes]) -> bytes:
    encoded = [b64encode(one).decode() for one in certificates]
    return json.dumps({"CACertificates": encoded}).encode() if encoded else b""


def firefox_policies(before: bytes, folder: str, certificates: list[bytes]) -> bytes:
    """With the files `folder`/NUMBER.der as ours. Raises `ValueError` if `before` is no such JSON.

    It is empty if nothing is left.
    """
    try:
        whole = json.loads(before or b"{}")
        policies = whole.setdefault("policies", {})
        policy = policies.setdefault("Certificates", {})
        others = [path for path in policy.get("Install", []) if not path.startswith(f"{folder}/")]
    except (AttributeError, TypeError, RecursionError) as error:
        raise ValueError(error) from None
    policy["Install"] = [*others, *(f"{folder}/{n}.der" for n in range(len(certificates)))]
    if whole == {"policies": {"Certificates": {"Install": []}}}:
        return b""
    return json.dumps(whole, indent=2).encode()


def nss_database(certificates: list[bytes]) -> bytes:
    """An NSS database that trusts these CAs for servers. NSS adds the columns that it lacks."""
    import sqlite3  # Here, since some builds of Python lack it.

    rows = [row for one in certificates for row in _nss_objects(one)]
    columns = sorted({attribute for row in rows for attribute in row})
    with NamedTemporaryFile() as file, closing(sqlite3.connect(file.name)) as database:
        database.execute("PRAGMA synchronous = OFF")
        names = ", ".join(f"a{attribute:x}" for attribute in columns)
        database.execute(
            f"CREATE TABLE nssPublic (id PRIMARY KEY UNIQUE ON CONFLICT ABORT, {names})"
        )
        for number, row in enumerate(rows, 1):
            values = [v.to_bytes(4) if isinstance(v, int) else v for v in map(row.get, columns)]
            marks = ", ".join("?" * len(values))
            database.execute(f"INSERT INTO nssPublic VALUES ({number}, {marks})", values)
        database.commit()
        return file.read()


def _nss_objects(certificate: bytes) -> list[dict[int, bytes | int]]:
    signed = split(split(certificate)[0])[0]
    serial, _, issuer, _, subject, *_ = split(signed)[signed[0] == 0xA0 :]
    sha1, md5 = (
        hashlib.new(n, certificate, usedforsecurity=False).digest() for n in ("sha1", "md5")
    )
    both: dict[int, bytes | int] = {_TOKEN: b"\1", _PRIVATE: b"\0", _MODIFIABLE: b"\1"}
    both |= {_LABEL: b"keelvm", _ISSUER: wrap(0x30, issuer), _SERIAL: wrap(2, serial)}
    own = both | {_VALUE: certificate, _ID: sha1, _SUBJECT: wrap(0x30, subject)}
    own |= {_CLASS: _CERTIFICATE, _TYPE: 0}
    trust = both | dict.fromkeys((_CLIENT_AUTH, _CODE_SIGNING, _EMAIL), _MUST_VERIFY)
    trust |= {_CLASS: _TRUST, _SERVER_AUTH: _TRUSTED_CA, _STEP_UP: b"\0", _SHA1: sha1, _MD5: md5}
    return [own, trust]
