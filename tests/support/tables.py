"""List a table's or a folder's images without opening any, so that empty files will do."""

from fedltf_core.data.user_data.layouts import LAYOUTS
from fedltf_core.settings.groups import DataSettings


def touch(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return root


def listing_of(root, content=None, *, name="labels.csv", **settings):
    """With `content`, which is text or bytes, read that table. Otherwise read the folder."""
    if content is not None:
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
        settings |= {"type": "table", "labels": root / name}
    data = DataSettings(**{"type": "folder", "path": root, **settings})
    return LAYOUTS[data.type].list_images(data, root / ".cache")


def labels_of(listing):
    return {entry.path: entry.label for entry in listing.entries}


def csv_of(header, *rows):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)])
