"""`fedltf deploy init`, `add` and `renew`."""

import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedltf.deploy import certificates, templates
from fedltf.deploy.layout import ServerFolder, require_site_name, split_address
from fedltf.deploy.toml_files import ServerFile, SiteFile
from fedltf.processes import program
from fedltf_core.errors import SettingsError
from fedltf_core.names import clean_name, name_key
from fedltf_core.settings.policy import Policy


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
        certificates.make_authority(server.path)
        certificates.make_server_certificate(server.path, host)
        _write(server.path / "server.toml", settings.text())
        _write(server.path / "nginx.conf", templates.nginx_conf(settings))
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
        certificates.make_server_certificate(server.path, server.read().host)
    return (
        f"The server's certificate is good for {certificates.SERVER_DAYS} days. Restart the "
        "server; the sites need no change."
    )


def _new_sites(sites: Sequence[str], server: ServerFolder) -> dict[str, bytes | None]:
    """Read each NAME or NAME=KEY, so that a mistake is refused before anything is written."""
    if not sites:
        raise SettingsError("Name the sites, as in: --site north --site south")
    names = set(map(name_key, server.keys()))
    keys = {certificates.read_public_key(file) for file in server.keys().values()}
    new: dict[str, bytes | None] = {}
    for site in sites:
        name, equals, file = site.partition("=")
        require_site_name(name := clean_name(name))
        if name_key(name) not in names and (left := server.site_folder(name)).exists():
            raise SettingsError(f"{left} is left from an earlier site. Move it away first.")
        if name_key(name) in names:
            raise SettingsError(f"There is already a site {name}. Give each a name of its own.")
        names.add(name_key(name))
        new[name] = key = certificates.read_public_key(Path(file).expanduser()) if equals else None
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
        public = public_key or certificates.make_node_key(folder / "node.key")
        _write(server.path / "keys" / f"{name}.pub", public.decode() + "\n")
        lines.append(f"     {folder}" + " (the site adds its own node.key)" * bool(public_key))
    return lines


def _write_starters(folder: Path, role: str) -> None:
    _write(folder / "start.sh", templates.start_script(role, program("fedltf")))
    (folder / "start.sh").chmod(0o755)
    templates.write_service(role, folder)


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
