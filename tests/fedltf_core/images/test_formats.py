"""Each format under any name, with faulty tags, and damaged."""

import contextlib
import io
import struct
import sys

import imagecodecs
import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from fedltf_core.images.decoding import UnreadableImageError, describe
from fedltf_core.images.formats import images_under
from tests.support.image_files import furthest, save_dicom, save_tiff, shown
from tests.support.user_data import noise, pictures, save

BOOT = Image.fromarray(pictures("boot")[0]).resize((64, 48), Image.Resampling.BICUBIC)
PHOTO = ImageOps.colorize(BOOT, "navy", "orange")
LOSSY = 4  # The mean difference that compression may make, in levels.


def encoded(name, image=PHOTO, **options):
    stream = io.BytesIO()
    if name == "HEIC":
        pillow_heif.from_pillow(image).save(stream, quality=95, **options)
    else:
        image.save(stream, name, **({} if name == "TIFF" else {"quality": 95}), **options)
    return stream.getvalue()


def difference(file, picture):
    return np.abs(shown(file, 32, 3) - shown(picture, 32, 3)).mean()


@pytest.mark.parametrize(
    ("name", "options"),
    [("HEIC", {}), ("AVIF", {}), ("JPEG2000", {}), ("JPEG2000", {"no_jp2": True})],
)
def test_a_format_is_found_and_read_whatever_the_file_is_called(tmp_path, name, options):
    names = ["IMG_1", "IMG_2.jpg", "IMG_3.HEIC", "IMG_4.avif", "IMG_5.jp2"]
    content = encoded(name, **options)
    for each in names:
        (tmp_path / each).write_bytes(content)

    assert sorted(images_under(tmp_path)) == names
    assert {describe(tmp_path / each).stats.longer_side for each in names} == {64}
    assert max(difference(tmp_path / each, PHOTO) for each in names) < LOSSY


@pytest.mark.parametrize("name", ["HEIC", "AVIF"])
def test_a_photograph_is_turned_once(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "a").write_bytes(encoded(name, PHOTO.rotate(90, expand=True), exif=exif.tobytes()))
    assert difference(tmp_path / "a", PHOTO) < LOSSY


@pytest.mark.parametrize(("mode", "picture"), [("I;16", BOOT), ("RGB;16", PHOTO)])
def test_ten_bit_heic_ignores_the_white_of_other_images(tmp_path, mode, picture):
    values = np.asarray(picture).astype("u2") * 257
    pillow_heif.from_bytes(mode, picture.size, values.tobytes()).save(tmp_path / "a", quality=95)
    found = shown(tmp_path / "a", 32, 3, white_level=4095)
    assert np.abs(found - shown(picture, 32, 3)).mean() < LOSSY


def test_heic_without_its_extra_is_called_heic(tmp_path, monkeypatch):
    (tmp_path / "a.jpg").write_bytes(encoded("HEIC"))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnreadableImageError, match=r"HEIC needs .*pip install '\.\[heic\]'$"):
        describe(tmp_path / "a.jpg")


def exif_of(*entries):
    """Each entry is a tag, its type, its count, and its value in four bytes."""
    table = b"".join(struct.pack("<2HI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


TURN = (0x0112, 3, 1, b"\6")


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "exif",
    [
        exif_of((0x010F, 11, 1, b"\0\0\x80?"), TURN),  # The maker, as a float.
        exif_of(TURN, (0x011A, 2, 3, b"72")),  # The resolution, as text.
        exif_of(TURN, (0x8769, 2, 3, b"no")),  # The address of more tags, as text.
        exif_of((0x0112, 2, 2, b"6")),
        exif_of((0x0112, 1, 1, b"\6")),
    ],
    ids=range(5),
)
def test_a_mistyped_exif_tag_still_lets_the_image_be_turned(tmp_path, name, exif):
    (tmp_path / "a").write_bytes(encoded(name, PHOTO.rotate(90, expand=True), exif=exif))
    assert difference(tmp_path / "a", PHOTO) < LOSSY


def test_an_image_with_broken_exif_data_is_read_as_it_is_stored(tmp_path):
    (tmp_path / "a").write_bytes(encoded("PNG", exif=b"Exif\0\0nonsense"))
    assert difference(tmp_path / "a", PHOTO) == 0


def test_a_lab_tiff_can_become_grey(tmp_path):
    file = save(tmp_path / "a.tif", BOOT.convert("RGB").convert("LAB"))
    assert furthest(shown(file), shown(BOOT)) <= 2


def test_a_kind_that_pillow_lacks_is_refused_by_its_formats_name(tmp_path):
    (tmp_path / "a").write_bytes(
        imagecodecs.jpeg8_encode(noise((8, 8), dtype="u2"), bitspersample=12)
    )
    with pytest.raises(UnreadableImageError, match="a kind of JPEG that is not supported"):
        describe(tmp_path / "a")


def test_a_tiff_that_lacks_strips_is_not_filled_with_black(tmp_path):
    file = save_tiff(tmp_path / "a", noise((8, 8), dtype="u2"), rowsperstrip=2, compression="lzw")
    length = struct.pack("<2HI", 257, 4, 1)
    file.write_bytes(file.read_bytes().replace(length + b"\x08", length + b"\x10"))
    with pytest.raises(UnreadableImageError, match="damaged"):
        shown(file)


def test_a_big_endian_bigtiff_of_8_bits_is_read(tmp_path):
    file = save_tiff(tmp_path / "a", np.asarray(PHOTO), bigtiff=True, byteorder=">")
    assert (describe(file).stats.peak, difference(file, PHOTO)) == (0, 0)


def test_a_camera_raw_file_is_not_taken_for_its_preview(tmp_path):
    (tmp_path / "a.NEF").write_bytes(encoded("TIFF"))
    with pytest.raises(UnreadableImageError, match="Camera raw is not supported"):
        describe(tmp_path / "a.NEF")


@pytest.mark.parametrize(("name", "frames"), [("GIF", 2), ("TIFF", 2), ("PNG", 2), ("MPO", 1)])
def test_frames_are_counted_but_not_a_phones_previews(tmp_path, name, frames):
    (tmp_path / "a").write_bytes(encoded(name, save_all=True, append_images=[PHOTO.rotate(180)]))
    assert describe(tmp_path / "a").frames == frames
    assert difference(tmp_path / "a", PHOTO) < LOSSY


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder, deep = tmp_path_factory.mktemp("sound"), noise((16, 16, 3), dtype="u2", most=65535)
    return [
        *(encoded(name) for name in ("JPEG", "TIFF", "HEIC", "AVIF", "JPEG2000")),
        imagecodecs.png_encode(deep),
        imagecodecs.jpeg2k_encode(deep),
        save_tiff(folder / "raw", deep, photometric="rgb").read_bytes(),
        save_tiff(folder / "lzw", deep, photometric="rgb", compression="lzw").read_bytes(),
        save_dicom(folder / "ct", deep[..., 0], WindowCenter=40, WindowWidth=400).read_bytes(),
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data())
def test_a_changed_byte_gives_pixels_or_a_named_problem(tmp_path_factory, sound, data):
    content = bytearray(data.draw(st.sampled_from(sound)))
    content[data.draw(st.integers(0, 400))] = data.draw(st.integers(0, 255))
    (file := tmp_path_factory.getbasetemp() / "changed").write_bytes(content)
    with contextlib.suppress(UnreadableImageError):
        assert describe(file).frames >= 1
        assert shown(file).shape == (8, 8)


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_a_file_that_is_cut_short_is_refused(tmp_path, sound, share):
    for content in sound:
        (tmp_path / "cut").write_bytes(content[: round(share * len(content))])
        with pytest.raises(UnreadableImageError):
            shown(tmp_path / "cut")
