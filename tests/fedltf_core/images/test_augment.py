import pytest
import torch
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms import functional as reference

from fedltf_core.images import augment
from fedltf_core.images.augment import (
    apply_view,
    crop_and_flip,
    crop_extents,
    draw_crops,
    draw_view,
    random_view,
)
from tests.support.runs import settings_for

PAPER = settings_for("preset=paper").phases["pretrain"].augment
JITTER = {"probability": 0.8, "strength": 0.8, "hue": 0.2}


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize(
    ("ours", "theirs", "amounts"),
    [
        (augment.brightness, reference.adjust_brightness, [0.2, 1.0, 1.8]),
        (augment.contrast, reference.adjust_contrast, [0.2, 1.0, 1.8]),
        (augment.saturation, reference.adjust_saturation, [0.2, 1.0, 1.8]),
        (augment.shift_hue, reference.adjust_hue, [-0.2, 0.0, 0.45]),
    ],
)
def test_each_image_changes_as_torchvision_would_change_it_alone(ours, theirs, amounts):
    pixels = torch.rand(3, 3, 8, 8, generator=generator())
    pixels[:, :, 0] = 0.5  # Grey has no hue.

    changed = ours(pixels, torch.tensor(amounts).view(-1, 1, 1, 1))

    expected = [theirs(image, amount) for image, amount in zip(pixels, amounts, strict=True)]
    torch.testing.assert_close(changed, torch.stack(expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize("channels", [1, 2, 3, 5])
def test_copies_of_one_image_get_different_views_and_the_input_is_untouched(channels):
    pixels = torch.rand(1, channels, 16, 16, generator=generator()).repeat(32, 1, 1, 1)
    before = pixels.clone()

    views = random_view(pixels, PAPER, generator())

    assert views.shape == pixels.shape
    assert 0 <= views.min() <= views.max() <= 1
    assert len(views.flatten(1).unique(dim=0)) == 32
    assert torch.equal(pixels, before)
    assert torch.equal(views, random_view(pixels, PAPER, generator()))


def test_crop_areas_are_distributed_like_torchvisions():
    torch.manual_seed(0)
    image = torch.empty(1, 500, 500)
    boxes = [RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    theirs = torch.tensor([height * width / 500**2 for _, _, height, width in boxes])

    extents = crop_extents(3000, 0.08, generator())

    quartiles = torch.tensor([0.25, 0.5, 0.75])
    ours = extents.prod(dim=1)
    torch.testing.assert_close(
        ours.quantile(quartiles), theirs.quantile(quartiles), atol=0.03, rtol=0
    )
    assert extents.max() <= 1
    assert (extents[:, 0] / extents[:, 1]).log().abs().max() <= torch.tensor(4 / 3).log() + 1e-6


def test_a_full_crop_is_the_image_or_its_mirror():
    pixels = torch.rand(4, 3, 9, 9, generator=generator())
    for flip, expected in [(0, pixels), (1, pixels.flip(3))]:
        view = crop_and_flip(pixels, draw_crops(4, min_area=1, flip=flip, generator=generator()))
        torch.testing.assert_close(view, expected, atol=1e-3, rtol=0)


def test_crops_never_reach_outside_the_image():
    crops = draw_crops(500, min_area=0.08, flip=0.5, generator=generator())
    view = crop_and_flip(torch.ones(500, 1, 8, 8), crops)
    assert view.min() > 0.9999


def test_jitter_and_greyscale_hit_their_share_of_images():
    pixels = torch.rand(2000, 3, 2, 2, generator=generator())
    jittered = augment.jitter(pixels, augment.draw_jitter(2000, 3, **JITTER, generator=generator()))
    greyed = augment.greyscale(
        pixels, augment.draw_greyscale(2000, 3, probability=0.2, generator=generator())
    )

    for changed, share in [(jittered, 0.8), (greyed, 0.2)]:
        assert (changed != pixels).flatten(1).any(1).float().mean() == pytest.approx(
            share, abs=0.03
        )


@pytest.mark.parametrize(("channels", "orders"), [(1, 2), (3, 24)])
def test_jitter_is_exactly_each_images_own_transforms_in_its_own_order(channels, orders):
    pixels = torch.rand(200, channels, 8, 8, generator=generator(1))
    transforms = [augment.brightness, augment.contrast, augment.saturation, augment.shift_hue]
    width, same = channels + 1, generator()
    chosen = torch.rand(200, generator=same) < 0.8
    sequences = torch.rand(200, width, generator=same).argsort(dim=1).argsort(dim=1).tolist()

    drawn = augment.draw_jitter(200, channels, **JITTER, generator=generator())

    expected = pixels.clone()
    for row in chosen.nonzero():
        for column in sequences[row]:
            expected[row] = transforms[column](expected[row], drawn[row, column].view(1, 1, 1, 1))
    assert len({tuple(sequences[row]) for row in chosen.nonzero()}) == orders
    assert torch.equal(augment.jitter(pixels, drawn), expected)


def test_applying_a_view_reads_no_value():
    drawn = draw_view(4, 3, PAPER, generator()).to("meta")  # That device holds none.
    assert apply_view(torch.empty(4, 3, 8, 8, device="meta"), drawn).shape == (4, 3, 8, 8)


def test_without_jitter_a_view_is_that_of_an_image_which_was_not_chosen():
    pixels = torch.rand(8, 3, 8, 8, generator=generator())
    never, hardly = (PAPER.model_copy(update={"jitter": each}) for each in (0, 1e-9))
    assert draw_view(8, 3, never, generator()).shape == (8, 7)
    assert torch.equal(*(random_view(pixels, each, generator()) for each in (never, hardly)))
