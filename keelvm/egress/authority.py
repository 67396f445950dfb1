"""A sandbox's own CA, and the certificates that the gateway shows to its guest."""

import datetime
import os
import ssl
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from keelvm_build.host.files import atomic_write

from .. import linux
from ..errors import SandboxError

_PEM = serialization.Encoding.PEM
_DAY = datetime.timedelta(days=1)
_SIGNS_CERTIFICATES = x509.KeyUsage(*[False] * 5, True, True, False, False)  # type: ignore[call-arg]

Key = ec.EllipticCurvePrivateKey


class Authority:
    def __init__(self, path: Path) -> None:
        """Load the CA's key and certificate from `path`, creating the file if it is missing."""
        if not path.exists():
            with atomic_write(path) as draft:
                draft.touch(0o600)
                draft.write_bytes(_new_authority())
        try:
            key = serialization.load_pem_private_key(path.read_bytes(), None)
            self._certificate = x509.load_pem_x509_certificate(path.read_bytes())
        except ValueError:
            raise SandboxError(f"{path} is damaged: delete it, and a new CA is made") from None
        assert isinstance(key, Key)
        self._key, self._leaf_key = key, _new_key()
        self._contexts = lru_cache(256)(self._new_context)
        self.certificate = self._certificate.public_bytes(_PEM)

    def context(self, name: str) -> ssl.SSLContext:
        return self._contexts(name, datetime.date.today())

    def _new_context(self, name: str, day: datetime.date) -> ssl.SSLContext:
        leaf = (
            _builder(self._leaf_key, "keelvm gateway", self._certificate.subject, 30)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
                critical=False,
            )
            .sign(self._key, hashes.SHA256())
        )
        context = server_context()
        with open(linux.memfd_create("keelvm-leaf"), "wb", buffering=0) as file:
            file.write(_private_pem(self._leaf_key) + leaf.public_bytes(_PEM))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


def server_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["h2", "http/1.1"])
    context.num_tickets = 0  # Each connection has a context of its own, so none could be resumed.
    return context


def _new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def _new_authority() -> bytes:
    key, common_name = _new_key(), f"keelvm sandbox CA {os.urandom(4).hex()}"
    certificate = (
        _builder(key, common_name, _name(common_name), 36500)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_SIGNS_CERTIFICATES, critical=True)
        .sign(key, hashes.SHA256())
    )
    return _private_pem(key) + certificate.public_bytes(_PEM)


def _builder(key: Key, common_name: str, issuer: x509.Name, days: int) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        issuer,
        _name(common_name),
        key.public_key(),
        x509.random_serial_number(),
        now - _DAY,
        now + days * _DAY,
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _private_pem(key: Key) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
