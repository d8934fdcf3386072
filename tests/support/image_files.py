"""Image files that Pillow cannot write, and the reading of any back."""

import numpy as np
import tifffile
from pydicom import Dataset, FileMetaDataset, uid

from fedltf_core.images.decoding import decode
from fedltf_core.images.preprocessing import Preprocessing
from tests.support.user_data import KINDS, pictures


def item(**elements):
    dataset = Dataset()
    dataset.update(elements)
    return dataset


def save_dicom(file, values, kind="MONOCHROME2", bits=None, **elements):
    dataset = item(SOPClassUID=uid.CTImageStorage, SOPInstanceUID="1.2.3")
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.set_pixel_data(values, kind, bits or 8 * values.itemsize, generate_instance_uid=False)
    dataset.update(elements)
    file.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(file, enforce_file_format=True)
    return file


def save_tiff(file, values, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(file, values, **options)
    return file


def shown(source, side=8, channels=1, **options):
    """Decode to whole numbers of shape (side, side), or (side, side, 3)."""
    pixels = decode(source, Preprocessing(channels, side, **options))
    return pixels.transpose(1, 2, 0).squeeze().astype(int)


def furthest(first, second):
    return np.abs(np.asarray(first, float) - second).max()


def make_ct_classes(root, count=14, start=0, **elements):
    """Write the pictures of `make_classes` from -600 to -345 HU, with a window that hides them."""
    header = {"RescaleSlope": 1, "RescaleIntercept": -1000, "WindowCenter": 40, "WindowWidth": 400}
    for kind in KINDS:
        for number in range(start, start + count):
            stored = pictures(kind)[number].astype(np.int16) + 400
            save_dicom(root / kind / f"scan{number}", stored, **header, **elements)
    return root
