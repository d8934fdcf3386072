"""A list of the user's images that the server reads, so that a resume can name what has changed."""

from functools import cache
from pathlib import Path
from typing import Self

from fedltf_core.data.dataset import Dataset
from fedltf_core.errors import ChangedDataError
from fedltf_core.names import changes_between
from fedltf_core.storage.files import JsonFile


class Inventory(JsonFile):
    """By path, all about an image that could change a result."""

    images: dict[str, str]

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        images, text = dict[str, str](), cache(dataset.target.text)
        for name, split in (("train", dataset.train), ("test", dataset.test)):
            if split.digests is None or split.paths is None:
                continue
            columns = [
                each for each in (split.digests, split.sites, split.groups) if each is not None
            ]
            for path, label, *facts in zip(
                split.paths, split.labels.tolist(), *columns, strict=True
            ):
                given = text(label)
                images[path] = images.get(path, "") + " ".join([name, given, *facts])
        return cls(images=images)

    def require_same_as(self, file: Path) -> None:
        """Raise ChangedDataError, naming the changes, if the list in that file is another."""
        if (before := self.read(file)) and before.images != self.images:
            raise ChangedDataError(
                "The data has changed since the run began: "
                f"{changes_between(before.images, self.images)}. "
                "Put it back as it was, or start a new run."
            )
