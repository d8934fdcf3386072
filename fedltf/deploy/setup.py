"""`fedltf deploy init`, `add` and `renew`, with the deployment's own certificate authority."""

import ipaddress
import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fedltf.deploy import toml_files
from fedltf.deploy.layout import ServerFolder, require_site_name, split_address
from fedltf.deploy.toml_files import ServerFile, SiteFile
from fedltf.processes import program
from fedltf_core.errors import DataError, SettingsError
from fedltf_core.names import clean_name, name_key
from fedltf_core.settings.policy import Policy

AUTHORITY_DAYS, SERVER_DAYS = 3650, 365


def init_deployment(
    folder: Path, address: str, sites: Sequence[str], control_port: int, *, trial: bool = False
) -> str:
    """Write the server's folder and one for each site, and return the steps to take next."""
    host, port = split_address(address)
    if port == control_port:
        raise SettingsError(
            f"Port {port} cannot serve both sites and control. Change --control-port."
        )
    folder, settings = (
        folder.expanduser().resolve(),
        ServerFile(host=host, port=port, control_port=control_port, trial=trial),
    )
    require_local_trial(settings)
    server = ServerFolder(folder / "server")
    if server.path.exists():
        raise SettingsError(
            f"{folder} already holds a deployment. Name a new folder, or add a site to this one "
            "with `fedltf deploy add`."
        )
    new = _new_sites(sites, server)
    with _writing(folder):
        server.path.mkdir(mode=0o700, parents=True)
        (server.path / "keys").mkdir()
        make_authority(server.path)
        make_server_certificate(server.path, host)
        _write(server.path / "server.toml", settings.text())
        _write(server.path / "nginx.conf", toml_files.nginx_conf(settings))
        _write_starters(server.path, "server")
        site_lines = _write_sites(server, new)
    return "\n".join(
        [
            f"1. Here, open port {port} and start {server.path / 'start.sh'}",
            "2. Move each site's folder to it, privately. There, run: ./start.sh /path/to/images",
            *site_lines,
            f"3. Here, train: fedltf deploy run {shlex.quote(str(folder))}",
            *(
                ()
                if trial
                else ["4. At each site, read what the run would send: fedltf deploy approve FOLDER"]
            ),
        ]
    )


def require_local_trial(settings: ServerFile) -> None:
    if settings.trial and not settings.is_local:
        raise SettingsError(
            f"A trial's sites say yes by themselves, so its server cannot be {settings.host}. Use "
            "127.0.0.1, or make a deployment without --trial."
        )


def add_sites(folder: Path, sites: Sequence[str]) -> str:
    """Write a folder for each new site, given as NAME or NAME=KEY, and return what to do next."""
    server = ServerFolder.of(folder)
    new = _new_sites(sites, server)
    with _writing(folder):
        site_lines = _write_sites(server, new)
    return "\n".join(
        ["Move each site's folder to it, privately. It takes part from the next run.", *site_lines]
    )


def renew_certificate(folder: Path) -> str:
    """Sign a new server certificate with the same CA, and return what to do next."""
    server = ServerFolder.of(folder)
    with _writing(folder):
        make_server_certificate(server.path, server.read().host)
    return (
        f"The server's certificate is good for {SERVER_DAYS} days. Restart the "
        "server; the sites need no change."
    )


def _new_sites(sites: Sequence[str], server: ServerFolder) -> dict[str, bytes | None]:
    """Read each NAME or NAME=KEY, so that a mistake is refused before anything is written."""
    if not sites:
        raise SettingsError("Name the sites, as in: --site north --site south")
    names = set(map(name_key, server.keys()))
    keys = {read_public_key(file) for file in server.keys().values()}
    new: dict[str, bytes | None] = {}
    for site in sites:
        name, equals, file = site.partition("=")
        require_site_name(name := clean_name(name))
        if name_key(name) not in names and (left := server.site_folder(name)).exists():
            raise SettingsError(f"{left} is left from an earlier site. Move it away first.")
        if name_key(name) in names:
            raise SettingsError(f"There is already a site {name}. Give each a name of its own.")
        names.add(name_key(name))
        new[name] = key = read_public_key(Path(file).expanduser()) if equals else None
        if key in keys:
            raise SettingsError(
                f"{file} is already another site's key. Give each a key of its own."
            )
        keys |= {key} if key else set()
    return new


def _write_sites(server: ServerFolder, keys: dict[str, bytes | None]) -> list[str]:
    """Write each site's folder, with a new private key unless it brought a public one."""
    settings, lines = server.read(), []
    peers = Policy().peers_needed(len(server.keys()) + len(keys))
    policy = {"min-peers": peers, **({"approve": "always"} if settings.trial else {})}
    for name, public_key in keys.items():
        (folder := server.site_folder(name)).mkdir(mode=0o700, parents=True)
        shutil.copy(server.authority, folder)
        site = SiteFile.model_validate({"server": settings.address, "site": name, "policy": policy})
        _write(folder / "site.toml", site.text())
        _write_starters(folder, "site")
        public = public_key or make_node_key(folder / "node.key")
        _write(server.path / "keys" / f"{name}.pub", public.decode() + "\n")
        lines.append(f"     {folder}" + " (the site adds its own node.key)" * bool(public_key))
    return lines


def _write_starters(folder: Path, role: str) -> None:
    _write(folder / "start.sh", toml_files.start_script(role, program("fedltf")))
    (folder / "start.sh").chmod(0o755)
    toml_files.write_service(role, folder)


def _write(file: Path, text: str) -> None:
    file.write_text(text, encoding="utf-8", newline="\n")


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SettingsError(
            f"{error.filename or folder} cannot be used ({error.strerror}). Check the path, its "
            "permissions and the space."
        ) from error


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
