"""The bound on what threads decode at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from fedltf_core.images import decoding
from fedltf_core.images.decoding import MemoryBudget
from tests.support.image_files import shown
from tests.support.user_data import noise, save

IMAGE_BYTES = 8 * 16 * 16


@pytest.mark.parametrize(("budget", "most"), [(1, 1), (2 * IMAGE_BYTES, 2), (4 * IMAGE_BYTES, 4)])
def test_as_many_images_are_in_flight_as_fit_and_no_more(tmp_path, monkeypatch, budget, most):
    file = save(tmp_path / "a.png", noise((16, 16, 4)))
    together, inside, counts, honest = threading.Barrier(most), [], [], decoding._square

    def square(*arguments):
        inside.append(None)
        together.wait(timeout=60)
        counts.append(len(inside))
        pixels = honest(*arguments)
        together.wait(timeout=60)
        inside.pop()
        return pixels

    monkeypatch.setattr(decoding, "_IN_FLIGHT", MemoryBudget(budget))
    monkeypatch.setattr(decoding, "_square", square)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(shown, [file] * 16))

    assert counts == [most] * 16


def test_a_failure_gives_its_share_back():
    budget = MemoryBudget(10)
    with pytest.raises(ZeroDivisionError), budget.reserved(10):
        _ = 1 / 0
    assert budget._free == 10


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_bands_are_put_on_white_as_the_whole_would_be(monkeypatch, mode):
    image = Image.fromarray(noise((16, 16, 4))).convert(mode)
    whole = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    monkeypatch.setattr(decoding, "_PIXELS_AT_ONCE", 5 * 16)
    assert np.array_equal(shown(image, 16, 3), np.asarray(whole)[..., :3])
