import io

import numpy as np
import pytest
from PIL import Image

from fedltf_core.data.public.sample import read_sample
from fedltf_core.images import near_duplicates
from fedltf_core.images.decoding import decode
from fedltf_core.images.near_duplicates import MAX_CLUSTER, cluster_near_duplicates
from fedltf_core.images.preprocessing import Preprocessing
from tests.support.user_data import noise

FASHION = read_sample().train.images


def saved(image, file_format, **options):
    image.save(file := io.BytesIO(), file_format, **options)
    return Image.open(file)


def with_a_copy(images):
    clusters = cluster_near_duplicates(images).clusters
    return np.bincount(clusters)[clusters] > 1


@pytest.mark.parametrize(
    "copy",
    [
        lambda image: saved(image, "JPEG", quality=50),
        lambda image: saved(image, "WEBP"),
        lambda image: saved(image.resize((21, 21)), "JPEG"),
        lambda image: image.resize((90, 60)),
        lambda image: image.convert("L"),
    ],
    ids=["jpeg", "webp", "smaller", "larger", "grey"],
)
def test_copies_are_found_among_many_other_images(copy):
    originals = FASHION[:1500].reshape(500, 3, 28, 28)  # Three pictures make a coloured one.
    copies = [
        decode(copy(Image.fromarray(each.transpose(1, 2, 0))), Preprocessing(3, 28))
        for each in originals[:40]
    ]

    clusters = cluster_near_duplicates(np.concatenate([originals, copies])).copies

    assert len(set(clusters[:500])) == 500
    assert (clusters[:40] == clusters[500:]).sum() >= 39


def test_different_clothes_of_one_cut_are_rarely_taken_for_copies():
    assert with_a_copy(FASHION).mean() < 0.01


@pytest.mark.parametrize("side", [8, 16, 64])
def test_stripes_under_noise_are_no_copies(side):
    stripes = 100 + 60 * np.sin(14 * np.arange(side) / side)
    images = stripes + noise((20, 1, side, side), most=86)  # A deviation of 25.
    assert not with_a_copy(images.astype(np.uint8)).any()


def test_flat_and_nearly_flat_images_are_no_copies():
    levels = np.arange(200, dtype=np.uint8)[:, None, None, None]
    faint = noise((1, 1, 16, 16), most=3)
    assert not with_a_copy(np.concatenate([levels + 0 * faint, levels + faint])).any()


def test_one_shape_in_another_shade_or_colour_is_no_copy():
    shape = FASHION[0] // 2
    tints = np.array([[0, 0, 0], [40, 40, 40], [120, 60, 60], [40, 100, 60]], np.uint8)
    assert not with_a_copy(shape + tints[:, :, None, None]).any()


@pytest.mark.parametrize(("count", "crowded"), [(MAX_CLUSTER, False), (MAX_CLUSTER + 1, True)])
def test_too_many_views_of_one_scene_are_counted_and_left_apart(count, crowded):
    views = FASHION[0] // 2 + noise((count, 1, 28, 28), most=2)

    clusters, _, look_alikes = cluster_near_duplicates(views)

    assert (len(set(clusters)), look_alikes) == ((count, count) if crowded else (1, 0))


def test_the_comparisons_grow_in_step_with_the_images_even_if_all_are_alike(monkeypatch):
    compare, pairs = near_duplicates._are_copies, []

    def counting(described, rows):
        pairs[-1] += len(rows) ** 2
        return compare(described, rows)

    monkeypatch.setattr(near_duplicates, "_are_copies", counting)
    for count in (512, 2048):
        pairs.append(0)
        cluster_near_duplicates(FASHION[0] // 2 + noise((count, 1, 28, 28), most=2))

    assert pairs[1] == 4 * pairs[0]


def test_plain_images_that_look_the_same_are_kept_together_but_are_no_copies():
    def stroke(slant, shift, bend, width, length):
        rows, columns = np.mgrid[:28, :28] - 13.5
        across = np.abs(columns - slant * rows - 2 * shift - bend * rows**2 / 40) - 1.5 - width
        inside = np.clip(1 - across, 0, 1) * np.clip(10 + 2 * length - np.abs(rows), 0, 1)
        return (255 * inside).astype(np.uint8)

    draws = np.random.default_rng(0).random((600, 5)) - 0.5
    strokes = np.stack([stroke(*each) for each in draws])[:, None]

    found = cluster_near_duplicates(strokes)

    assert len(set(found.clusters)) + 20 < len(set(found.copies))
