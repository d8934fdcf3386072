"""A hash of the code that sites run, to catch a site that runs other code than the server."""

import hashlib
from functools import cache
from pathlib import Path

import fedltf_core

CODE_ROOT = Path(fedltf_core.__file__).resolve().parent.parent


@cache  # A process runs the code that it loaded, whatever becomes of the files.
def code_fingerprint(
    root: Path = CODE_ROOT, packages: tuple[str, ...] = ("client_app", "fedltf_core")
) -> str:
    """Hash the packages' Python files, whatever their line endings."""
    content = hashlib.sha256()
    for package in packages:
        files = {file.relative_to(root).as_posix(): file for file in (root / package).rglob("*.py")}
        # A wheel has conf/ inside the core. A method's file there has a digest of its own.
        for name in sorted(name for name in files if not name.startswith("fedltf_core/conf/")):
            content.update(name.encode() + files[name].read_bytes().replace(b"\r\n", b"\n"))
    return content.hexdigest()[:12]


def run_fingerprint() -> str:
    """Cover the server too: all the code that a run's weights depend on."""
    return code_fingerprint(packages=("client_app", "fedltf_core", "server_app"))
