"""A fleet's own certificate authority, and addresses with the security that goes with them."""

import os
import re
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID
from distributed import Security

from accelc.runtime.errors import InputError

Role = Literal["scheduler", "worker", "client"]

_ROLES: tuple[Role, ...] = ("scheduler", "worker", "client")
_AUTHORITY = "ca.pem"
_VALID_FOR = timedelta(days=5 * 365)
_DEFAULT_PORT = 8786
_ADDRESS = re.compile(r"(?:(tls|tcp)://)?(\[[0-9a-f:.]+\]|[\w.-]+)(?::([0-9]{1,5}))?/?", re.IGNORECASE)


def write_credentials(folder: Path) -> list[Path]:
    """The authority's own key is thrown away, so that nobody can ever mint another member."""
    names = [_AUTHORITY, *(f"{role}.pem" for role in _ROLES)]
    if taken := [name for name in names if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} exists, and was left untouched.", "Choose a new folder.")
    authority = ec.generate_private_key(ec.SECP256R1())
    contents = [_certificate("authority", authority, authority)]
    for role in _ROLES:
        key = ec.generate_private_key(ec.SECP256R1())
        secret = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        contents.append(secret + _certificate(role, key, authority))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, content in zip(names, contents, strict=True):
        with open(folder / name, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
            stream.write(content)
    return [folder / name for name in names]


def full_address(text: str) -> str:
    """TLS, unless the address itself asks for plain `tcp://`."""
    match = _ADDRESS.fullmatch(text.strip())
    if match is None or int(match[3] or 0) > 0xFFFF:
        raise InputError(f"{text!r} is not the address of a fleet.", f"Give HOST:PORT, such as lab-1:{_DEFAULT_PORT}.")
    return f"{(match[1] or 'tls').lower()}://{match[2]}:{int(match[3] or _DEFAULT_PORT)}"


def security_for(role: Role, address: str, folder: Path | None) -> Security:
    if address.startswith("tcp://"):
        if folder is not None:
            raise InputError(f"{address} is not encrypted, so the credentials would go unused.", "Leave out tcp://.")
        return Security(require_encryption=False)
    if folder is None:
        raise InputError(
            f"{address} admits only members with credentials.",
            "Give --credentials DIR, the folder that `accelc fleet init` made. For plain Dask, write tcp://HOST:PORT.",
        )
    authority, own = folder / _AUTHORITY, folder / f"{role}.pem"
    for path in (authority, own):
        if not path.is_file():
            raise InputError(f"{path} is missing.", "Copy it from the folder that `accelc fleet init` made.")
    try:
        ssl.create_default_context(cafile=authority).load_cert_chain(own)
    except ssl.SSLError as error:
        raise InputError(f"{authority} or {own} is damaged: {error}.") from error
    return Security(require_encryption=True, tls_ca_file=str(authority), **{f"tls_{role}_cert": str(own)})


def _certificate(name: str, key: ec.EllipticCurvePrivateKey, authority: ec.EllipticCurvePrivateKey) -> bytes:
    def named(name: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"accelc fleet {name}")])

    signs, now = key is authority, datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True, key_cert_sign=signs, crl_sign=signs, content_commitment=False, key_encipherment=False,
        data_encipherment=False, key_agreement=False, encipher_only=False, decipher_only=False,
    )  # fmt: skip
    certificate = (
        x509.CertificateBuilder(named("authority"), named(name), key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=2))  # members' clocks may be behind
        .not_valid_after(now + _VALID_FOR)
        .add_extension(x509.BasicConstraints(ca=signs, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()), critical=False)
        .sign(authority, hashes.SHA256())
    )
    return certificate.public_bytes(serialization.Encoding.PEM)
