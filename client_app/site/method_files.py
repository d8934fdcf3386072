"""Users' method files at a site that runs its installed code. They are text until approved."""

import hashlib
import io
import zipfile
from pathlib import Path

from client_app.site.node import Node
from fedltf_core.errors import RefusedError
from fedltf_core.settings.phases import PluginSettings
from fedltf_core.settings.plugins.code import code_digest
from fedltf_core.storage.files import atomic_write

_MOST_FILES, _MOST_BYTES = 16, 2**20


def keep_method_files(bundle: bytes, node: Node) -> None:
    """Copy the method files out of Flower's bundle, each named by its SHA-256, to be read."""
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        names = [n for n in archive.namelist() if n.startswith("conf/method/") and n[-3:] == ".py"]
        for name in names[:_MOST_FILES]:
            with archive.open(name) as member:
                source = member.read(_MOST_BYTES + 1)
            file = node.method_files / f"{hashlib.sha256(source).hexdigest()}.py"
            if len(source) <= _MOST_BYTES and not file.exists():
                with atomic_write(file) as temporary:
                    temporary.write_bytes(source)


def approved_file(phase: PluginSettings, node: Node) -> tuple[Path, bytes]:
    """Return the phase's file and its content, or raise RefusedError if that is not approved."""
    unapproved = None
    for file in sorted(node.method_files.glob("*.py")):
        if code_digest(source := file.read_bytes()) == phase.digest:
            if (digest := hashlib.sha256(source).hexdigest()) in node.policy.approved_code:
                return file, source
            unapproved = digest
    if not unapproved:
        raise RefusedError(f"{phase.code:.60}.py is not in the run's bundle, or is over 1 MB")
    raise RefusedError(
        f"it has not approved the code in {phase.code:.60}.py. The site can read the copy in the "
        f"folder `methods` of its work-dir, and add {unapproved} to `approved-code` in its "
        "site.toml"
    )
