"""A deployment's own certificate authority, its server's certificate, and the sites' keys."""

import ipaddress
import os
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fedltf_core.errors import DataError

AUTHORITY_DAYS, SERVER_DAYS = 3650, 365


def make_authority(folder: Path) -> None:
    """Write ca.key and the self-signed ca.crt."""
    key = ec.generate_private_key(ec.SECP256R1())
    usage = x509.KeyUsage(
        *(False, False, False, False, False),
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    certificate = (
        _certificate("FedLTF authority", key, key, AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
        .sign(key, hashes.SHA256())
    )
    _write_pair(folder / "ca", key, certificate)


def make_server_certificate(folder: Path, host: str) -> None:
    """Name the host, and loopback too, where nginx and the coordinator reach the SuperLink."""
    authority = serialization.load_pem_private_key((folder / "ca.key").read_bytes(), None)
    assert isinstance(authority, ec.EllipticCurvePrivateKey)
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _certificate("FedLTF server", key, authority, SERVER_DAYS)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), critical=False)
        .add_extension(_alternative_names([host, "localhost", "127.0.0.1"]), critical=False)
        .sign(authority, hashes.SHA256())
    )
    _write_pair(folder / "server", key, certificate)


def days_left(certificate: Path) -> int:
    expiry = x509.load_pem_x509_certificate(certificate.read_bytes()).not_valid_after_utc
    return (expiry - datetime.now(UTC)).days


def make_node_key(file: Path) -> bytes:
    """Write a private key, and return the public one."""
    key = ec.generate_private_key(ec.SECP384R1())
    _write_secret(
        file, key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption())
    )
    return key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)


def read_public_key(file: Path) -> bytes:
    """Return an ECDSA key in OpenSSH's form without its comment, so that keys can be compared."""
    try:
        key = serialization.load_ssh_public_key(file.read_bytes().strip())
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise ValueError("Flower takes only ECDSA keys")
    except (OSError, ValueError, UnsupportedAlgorithm) as error:
        raise DataError(
            f"{file} is not a site's public key ({error}). Give the node.key.pub that this makes: "
            "ssh-keygen -t ecdsa -b 384 -N '' -f node.key"
        ) from error
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)


def _certificate(
    name: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    subject, issuer = (
        x509.Name([x509.NameAttribute(x509.OID_COMMON_NAME, each)])
        for each in (name, "FedLTF authority")
    )
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # A site's clock may be behind.
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )


def _alternative_names(hosts: Sequence[str]) -> x509.SubjectAlternativeName:
    names: list[x509.GeneralName] = []
    for host in dict.fromkeys(hosts):
        try:
            names.append(x509.IPAddress(ipaddress.ip_address(host)))
        except ValueError:
            names.append(x509.DNSName(host))
    return x509.SubjectAlternativeName(names)


def _write_pair(stem: Path, key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> None:
    _write_secret(
        stem.with_suffix(".key"),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption()),
    )
    stem.with_suffix(".crt").write_bytes(certificate.public_bytes(Encoding.PEM))


def _write_secret(file: Path, content: bytes) -> None:
    """The file is never readable by others, not even for a moment."""
    temporary = file.with_suffix(".new")
    temporary.unlink(missing_ok=True)
    with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
        stream.write(content)
    os.replace(temporary, file)
