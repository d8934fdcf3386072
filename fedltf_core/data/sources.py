"""Load the data set that the settings name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from fedltf_core.arrays import Pixels
from fedltf_core.data.dataset import Dataset, Images, Rows, Split, subset_rows, texts
from fedltf_core.data.public.catalogue import PUBLIC_DATA
from fedltf_core.data.public.locate import (
    cache_folder,
    checked_files,
    label_file,
    needs_download,
    with_human_labels,
)
from fedltf_core.data.public.sample import read_sample
from fedltf_core.data.user_data.assemble import read_user_data
from fedltf_core.data.user_data.cache import ImageCache
from fedltf_core.data.user_data.layouts import LAYOUTS
from fedltf_core.images.decoding import decode
from fedltf_core.images.preprocessing import Preprocessing
from fedltf_core.settings.groups import LABEL_SETS, DataSettings
from fedltf_core.settings.schema import Settings

_reader: ContextVar[Callable[[DataSettings], Dataset] | None] = ContextVar("reader", default=None)


class SharedReading:
    """The data set that was read last, for a server and the sites that it simulates."""

    def __init__(self) -> None:
        self._read = lru_cache(maxsize=1)(_read)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Serve `load_dataset` inside the block, unless an outer block already does."""
        token = _reader.set(_reader.get() or self._read)
        try:
            yield
        finally:
            _reader.reset(token)


def load_dataset(settings: DataSettings) -> Dataset:
    """Read a user's files or a public data set, which is downloaded if need be."""
    return (_reader.get() or _read)(settings)


def _read(settings: DataSettings) -> Dataset:
    if settings.is_user_data:
        return read_user_data(settings, ImageCache(cache_folder()))
    whole = _read_public(settings)
    native = whole.preprocessing
    preprocessing = Preprocessing(
        settings.channels or native.channels,
        settings.image_size or native.image_size,
        interpolation=settings.interpolation,
    )

    def prepared(split: Split, name: str, count: int | None) -> Split:
        rows = subset_rows(len(split), count, f"{name}_images")
        split = split if count is None else split.take(rows)
        return replace(
            split,
            images=split.images
            if preprocessing.shape == native.shape
            else _Resized(split.images, preprocessing),
            true_labels=split.labels if split.true_labels is None else split.true_labels,
            paths=texts([f"{name}/{row:05}" for row in rows.tolist()]),
        )

    return Dataset(
        whole.classes,
        prepared(whole.train, "train", settings.train_images),
        prepared(whole.test, "test", settings.test_images),
        preprocessing,
    )


def training_crop(settings: DataSettings, image_size: int) -> int | None:
    """Return the side in pixels that the source's protocol crops images to, if it crops them."""
    share = LAYOUTS[settings.type].training_crop if settings.is_user_data else None
    return round(share * image_size) if share else None


def must_download(settings: DataSettings) -> bool:
    data = PUBLIC_DATA.get(settings.images_of)
    return data is not None and needs_download(data, settings.path)


def must_fetch(settings: Settings) -> str | None:
    """Name what a run may have to download before its checks can be made."""
    name = settings.model.name
    from_hub = name if name and not Path(name).is_absolute() else None
    return settings.data.type if must_download(settings.data) else from_hub


def _read_public(settings: DataSettings) -> Dataset:
    if settings.type == "sample":
        return read_sample()
    data = PUBLIC_DATA[settings.images_of]
    labels = label_file(data, settings) if settings.type in LABEL_SETS else None
    dataset = data.read(checked_files(data, settings.path))
    return with_human_labels(dataset, labels, settings) if labels else dataset


@dataclass(frozen=True)
class _Resized:
    """A public data set's images at another size or in other channels, converted when read."""

    source: Pixels
    preprocessing: Preprocessing

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape[0], *self.preprocessing.shape

    def __getitem__(self, rows: Rows, /) -> Images:
        images = (Image.fromarray(each.transpose(1, 2, 0).squeeze()) for each in self.source[rows])
        return np.stack([decode(image, self.preprocessing) for image in images])
