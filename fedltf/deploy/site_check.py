"""`fedltf deploy check`: test all that a site needs, and give the remedy for each fault."""

import math
import os
import shutil
import ssl
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import httpx

from client_app.site.node import Node
from client_app.site.sources import survey_of
from fedltf.deploy.contact import Contact, contact
from fedltf.deploy.layout import SiteFolder
from fedltf.deploy.node_config import node_without_data, started_node
from fedltf.processes import flower_environment
from fedltf_core import __version__
from fedltf_core.data.user_data.preprocessing import choose_preprocessing
from fedltf_core.errors import FedLTFError, SettingsError
from fedltf_core.events import printable
from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.names import format_names
from fedltf_core.storage.files import private_folder
from fedltf_core.wire.flower_internals import is_key_registered

_MOST_CLASSES_LISTED = 200
_ROOM_FOR_MODELS = 1e9  # Bytes.


class Finding(NamedTuple):
    """The result of one of the site's tests.

    `passed` is None for a test that an earlier fault made impossible.
    """

    name: str
    passed: bool | None
    text: str = ""


def check_site(folder: Path, images: Path | None, labels: Path | None) -> None:
    """Print a line for each test, and raise SettingsError if any fails."""
    site, failed = SiteFolder.of(folder), []
    os.environ["no_proxy"] = flower_environment(site.path)["no_proxy"]  # As the SuperNode has it.
    for findings in (_server_findings(site), _local_findings(site, images, labels)):
        for name, passed, text in findings:
            verdict = {True: "ok", False: "FAILED", None: "not tested"}[passed]
            print(printable(f"{name:12} {verdict:10} {text}".rstrip()), flush=True)
            failed += [name] * (passed is False)
    if failed:
        raise SettingsError(f"The site is not ready. Mend its {', '.join(failed)}, as said above.")


def _server_findings(site: SiteFolder) -> Iterator[Finding]:
    settings = site.read()
    try:
        answer = contact(settings.server, site.authority)
    except (httpx.HTTPError, OSError) as error:
        yield from _unreached(site, settings.server, error)
        yield from (Finding(name, None) for name in ("clock", "key", "version"))
        return
    yield Finding("address", True, settings.server)
    yield Finding("certificate", True, "The server's is signed by ca.crt.")
    fault = answer.clock_fault
    yield Finding(
        "clock", not fault, f"{fault or f'{answer.seconds_ahead:+.0f} s from the server'}."
    )
    yield Finding("key", None) if fault else _key(site, settings.server)
    yield _version(answer)


def _unreached(site: SiteFolder, server: str, error: Exception) -> Iterator[Finding]:
    if isinstance(error, OSError):
        yield Finding("address", None)
        remedy = "Copy it again from the coordinator."
        yield Finding("certificate", False, f"{site.authority} cannot be read ({error}). {remedy}")
    elif cause := _certificate_error(error):
        yield Finding("address", True, server)
        remedy = (
            "Check this machine's date. If it is right, the coordinator runs `fedltf deploy renew`."
            if "expired" in cause or "not yet valid" in cause
            else "Check `server` in site.toml, and that ca.crt is this deployment's. A proxy that "
            "inspects TLS must let this server pass."
        )
        yield Finding("certificate", False, f"The server's is not trusted ({cause}). {remedy}")
    else:
        yield Finding(
            "address",
            False,
            f"{server} does not answer ({error}). Check `server` in site.toml, that the server is "
            "running, and that the firewalls let its port pass. Behind a proxy, set HTTPS_PROXY.",
        )
        yield Finding("certificate", None)


def _certificate_error(error: BaseException | None) -> str | None:
    if error is None or isinstance(error, ssl.SSLCertVerificationError):
        return error.verify_message if error else None
    return _certificate_error(error.__cause__ or error.__context__)


def _key(site: SiteFolder, server: str) -> Finding:
    try:
        known = is_key_registered(server, site.authority, site.key)
    except httpx.HTTPError as error:
        cause = str(error).partition("\n")[0]
        return Finding("key", False, f"The server did not say ({cause}). Try again in a minute.")
    except (OSError, ValueError, TypeError) as error:
        remedy = "Put the site's private key there, without a password."
        return Finding("key", False, f"{site.key} cannot be read ({error}). {remedy}")
    unknown = "The server does not know it. The coordinator adds it with `fedltf deploy add`."
    return Finding("key", known, "The server knows it." if known else unknown)


def _version(answer: Contact) -> Finding:
    ours = f"FedLTF {__version__} ({code_fingerprint()})"
    if answer.release and answer.release[1] == code_fingerprint():
        return Finding("version", True, f"{ours}, as on the server.")
    theirs = "{} ({})".format(*answer.release) if answer.release else "an earlier release"
    return Finding(
        "version",
        False,
        f"This is {ours}, and the server has {theirs}. Install the same release on both, and "
        "restart them.",
    )


def _local_findings(
    site: SiteFolder, images: Path | None, labels: Path | None
) -> Iterator[Finding]:
    decoded = 0
    try:
        node = started_node(site, images, labels)
        if not (node.data_path or node.labels):
            raise SettingsError("No images are named. Set data-path in site.toml, or give it here.")
        survey = survey_of(node)
        least = 1 if node.policy.secure_aggregation else node.min_images
        if (labelled := sum(survey.labels.values())) < least:
            raise SettingsError(
                f"Only {labelled} images have a label, and a run needs {least}. Check "
                "that data-path names the folder just above the class folders."
            )
        shape = choose_preprocessing(node.data_settings(), survey.traits).shape
        decoded = survey.images * math.prod(shape)
        classes = [f"{name} ({count:,})" for name, count in sorted(survey.labels.items())]
        listed = f"{len(classes):,} classes: {format_names(classes, _MOST_CLASSES_LISTED)}"
        yield Finding("data", True, f"{survey.images:,} images, {listed}.")
    except (FedLTFError, OSError) as error:
        yield Finding("data", False, str(error))
    yield _disk(node_without_data(site), decoded)


def _disk(node: Node, decoded_bytes: int) -> Finding:
    try:
        for folder in (node.work_dir, node.records):
            tempfile.TemporaryFile(dir=private_folder(folder)).close()
    except OSError as error:
        remedy = "Give it to the user who runs the site."
        return Finding("disk", False, f"{folder} cannot be written ({error.strerror}). {remedy}")
    free, needed = shutil.disk_usage(node.work_dir).free, decoded_bytes + _ROOM_FOR_MODELS
    text = f"{free / 1e9:.1f} GB are free in {node.work_dir}. A run needs about {needed / 1e9:.1f}."
    remedy = " Free some space, or name another work-dir in site.toml."
    return Finding("disk", free >= needed, text + remedy * (free < needed))
