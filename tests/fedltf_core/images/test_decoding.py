"""Decoding, and the cache that spares a second time."""

import os
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from fedltf_core.data.user_data import cache
from fedltf_core.data.user_data.assemble import read_user_data
from fedltf_core.errors import DataError
from fedltf_core.images.decoding import decode, describe
from fedltf_core.images.preprocessing import Preprocessing
from tests.support.runs import settings_for
from tests.support.user_data import make_classes, noise, pictures, save

DEEP = noise((8, 8, 3), dtype=np.uint16, most=4095)


def png(width, height, depth, colour_type, rows):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, 0)
    body = zlib.compress(b"".join(b"\0" + row for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", body) + chunk(b"IEND", b"")
    )


def colour_tiff(order, compressed):
    body = DEEP.astype(f"{order}u2").tobytes()
    body = zlib.compress(body) if compressed else body
    tags = {
        256: 8,
        257: 8,
        258: 16,
        259: 8 if compressed else 1,
        262: 2,
        273: 122,
        277: 3,
        278: 8,
        279: len(body),
    }
    entries = b"".join(
        struct.pack(f"{order}2HI2H", tag, 3, 1, value, 0) for tag, value in tags.items()
    )
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    return start + entries + bytes(4) + body


@pytest.mark.parametrize(
    "content",
    [
        png(8, 8, 16, 2, [row.astype(">u2").tobytes() for row in DEEP]),
        *(colour_tiff(order, compressed) for order in "<>" for compressed in (False, True)),
    ],
    ids=range(5),
)
def test_twelve_bit_colour_keeps_its_low_bits(tmp_path, content):
    (file := tmp_path / "deep").write_bytes(content)
    assert describe(file).stats.peak == DEEP.max()
    pixels = decode(file, Preprocessing(3, 8, white_level=4095))
    assert np.array_equal(pixels.transpose(1, 2, 0), (DEEP / 4095 * 255).round())


@pytest.mark.parametrize(
    ("fit", "row", "column"),
    [
        ("stretch", [50] * 2 + [200] * 4 + [50] * 2, [200] * 8),
        ("crop", [200] * 8, [200] * 8),
        ("pad", [50] * 2 + [200] * 4 + [50] * 2, [0] * 2 + [200] * 4 + [0] * 2),
    ],
)
def test_a_wide_image_follows_the_rule(fit, row, column):
    wide = np.full((400, 800), 50, np.uint8)
    wide[:, 200:600] = 200
    square = decode(wide, Preprocessing(1, 8, fit))[0]
    assert square[4].tolist() == pytest.approx(row, abs=20)
    assert square[:, 4].tolist() == column
    assert decode(np.zeros((1, 900), np.uint8), Preprocessing(1, 8, fit)).shape == (1, 8, 8)


@pytest.mark.parametrize("side", [13_100, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    (tmp_path / "huge.png").write_bytes(png(side, side, 8, 0, []))
    with pytest.raises(DataError, match="over 170,000,000 pixels"):
        describe(tmp_path / "huge.png")


def test_a_large_turned_jpeg_decodes_like_its_upright_original(tmp_path):
    large = Image.fromarray(pictures("boot")[0]).resize((2000, 1500), Image.Resampling.BILINEAR)
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "a.jpg", large.rotate(90, expand=True), exif=exif, quality=95)
    form = Preprocessing(1, 32)
    assert np.abs(decode(tmp_path / "a.jpg", form).astype(int) - decode(large, form)).max() <= 3


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_a_turned_or_negative_tiff_reads_like_a_plain_one(tmp_path, scale):
    upright, form = noise((8, 12)), Preprocessing(1, 8)
    save(tmp_path / "turned.tif", np.rot90(upright) * scale, tiffinfo={274: 6})
    assert np.array_equal(decode(tmp_path / "turned.tif", form), decode(upright, form))

    save(file := tmp_path / "negative.tif", (255 - upright) * scale)
    black_is_zero = struct.pack("<2H2I", 262, 3, 1, 1)
    file.write_bytes(file.read_bytes().replace(black_is_zero, struct.pack("<2H2I", 262, 3, 1, 0)))
    assert np.array_equal(decode(file, form), decode(upright, form))


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Read `images`, and return the data set with the names of the files that were opened."""
    make_classes(tmp_path / "images", 4)
    opened, honest = [], Image.open
    monkeypatch.setattr(
        Image, "open", lambda f, **k: opened.append(os.path.basename(f.name)) or honest(f, **k)
    )

    def reading(*overrides):
        opened.clear()
        data = settings_for("data=folder", f"data.path={tmp_path / 'images'}", *overrides).data
        return read_user_data(data, cache.ImageCache(tmp_path / "cache")), set(opened)

    return reading


def all_pixels(dataset):
    return dataset.train.images[np.arange(len(dataset.train))]


def test_a_second_reading_opens_only_what_changed(read, tmp_path):
    file = save(tmp_path / "images/bag/a.bmp", pictures("bag")[50])
    first, _ = read()
    assert isinstance(first.train.images._map, np.memmap)
    assert read()[1] == set()

    before = file.stat()
    save(file, pictures("bag")[51])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    second, opened = read()

    assert (opened, file.stat().st_size) == ({"a.bmp"}, before.st_size)
    assert np.array_equal(all_pixels(second)[0, 0], pictures("bag")[51])
    assert np.array_equal(all_pixels(first)[0, 0], pictures("bag")[50])


@pytest.mark.parametrize("pattern", ["*.uint8", "index.sqlite"])
def test_a_damaged_cache_is_rebuilt(read, tmp_path, pattern):
    expected = all_pixels(read()[0])
    next((tmp_path / "cache").rglob(pattern)).write_bytes(b"damaged" * 10)
    assert np.array_equal(all_pixels(read()[0]), expected)


def test_the_data_decides_size_channels_and_white_unless_they_are_named(read, tmp_path):
    assert read()[0].preprocessing == Preprocessing(1, 28)
    save(tmp_path / "images/bag/colour.webp", noise((30, 500, 3)))
    save(tmp_path / "images/bag/deep.tif", DEEP[..., 0])
    assert read()[0].preprocessing == Preprocessing(3, 28, white_level=4095)
    named = ("data.image_size=16", "data.channels=1", "data.fit=pad", "data.white_level=9000")
    assert read(*named)[0].preprocessing == Preprocessing(1, 16, "pad", 9000)


def test_one_bright_image_that_darkens_the_others_is_warned_of(read, tmp_path):
    for number, most in enumerate((4000, 4000, 65535)):
        save(tmp_path / f"images/bag/{number}.png", noise((9, 9), number, np.uint16, most))
    assert "use 12 bits, but 65535 is white" in read()[0].remarks.warnings[0]


def test_a_disk_too_small_for_the_images_is_refused_before_decoding(read, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(DataError, match=r"Lower data\.image_size"):
        read()
