"""A hash of the code that sites run, to catch a site that runs other code than the server."""

import hashlib
from pathlib import Path

import fedltf_core

CODE_ROOT = Path(fedltf_core.__file__).resolve().parent.parent


def code_fingerprint(root: Path = CODE_ROOT) -> str:
    content = hashlib.sha256()
    for package in ("client_app", "fedltf_core"):
        files = {file.relative_to(root).as_posix(): file for file in (root / package).rglob("*.py")}
        for name in sorted(files):
            content.update(name.encode() + files[name].read_bytes().replace(b"\r\n", b"\n"))
    return content.hexdigest()[:12]
