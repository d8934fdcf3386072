"""Turn a site's site.toml into the node config that its ClientApp reads."""

import tomllib
from pathlib import Path

from client_app.site.node import Node
from fedltf.deploy.layout import SiteFolder
from fedltf.deploy.supervising import is_supervised
from fedltf_core.errors import DataError
from fedltf_core.settings.blocks import joined_names
from fedltf_core.storage.reviews import REVIEWS_FILE


def node_config(site: SiteFolder, images: Path | None, labels: Path | None) -> dict[str, str]:
    """Return the SuperNode's node config, with absolute paths. The arguments win over the file."""
    settings, paths = site.read(), {}
    for key, given, written in (
        ("data-path", images, settings.data_path),
        ("labels", labels, settings.labels),
    ):
        if path := given or (written and site.path / Path(written).expanduser()):
            if not path.exists():
                raise DataError(
                    f"The {key} {path} does not exist. "
                    f"Correct it in {site.path / 'site.toml'}, or on the command line."
                )
            paths[key] = str(path.resolve())
    return paths | _without_data(site)


def current_policy(site: SiteFolder) -> dict[str, str]:
    """Return the keys that are read anew for every order."""
    settings = site.read()
    return {"policy": settings.policy.model_dump_json(), "min-images": str(settings.min_images)}


def started_node(site: SiteFolder, images: Path | None = None, labels: Path | None = None) -> Node:
    """Describe the site as site.toml does, with the paths that it was last started with."""
    settings = site.read()
    in_force = is_supervised(site.path) or not (settings.data_path or settings.labels)
    if not (images or labels) and in_force and site.node_config.is_file():
        last = tomllib.loads(site.node_config.read_text(encoding="utf-8"))
        images, labels = (Path(last[k]) if k in last else None for k in ("data-path", "labels"))
    node = Node.from_config(node_config(site, images, labels))
    assert node
    return node


def node_without_data(site: SiteFolder) -> Node:
    """Describe the site's own folders and policy, even if its images are not there now."""
    node = Node.from_config(_without_data(site))
    assert node
    return node


def _without_data(site: SiteFolder) -> dict[str, str]:
    settings = site.read()
    given = {
        key: value if isinstance(value, str) else joined_names(value)
        for key, value in settings.reading().items()
    }
    return {
        "site": settings.site,
        **given,
        "site-dir": str(site.path),
        "work-dir": str(site.work_dir.resolve()),
        "reviews": str(site.path / REVIEWS_FILE),
        **current_policy(site),
        **({"device": settings.device} if settings.device else {}),
    }
