"""The guards of the web app, and the images that it sends."""

import io

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from fedltf.review.results import find_results
from fedltf_core.data.public.sample import read_sample
from fedltf_core.images.preprocessing import Preprocessing
from tests.support.review import app_of, results_with_files
from tests.support.user_data import noise, save

TOKEN = {"token": "secret"}


def client_for(results, spot_check=None):
    return TestClient(app_of(results, spot_check), base_url="http://127.0.0.1:8700")


def picture(client, row, size="large"):
    response = client.get(f"/images/{size}/{row}", params=TOKEN)
    assert response.headers["cache-control"] == "no-store"
    return Image.open(io.BytesIO(response.content))


def test_every_request_needs_the_token_and_our_own_host_name(tmp_path):
    results = results_with_files(tmp_path, save(tmp_path / "a.png", noise((8, 8))))
    client = client_for(results)
    requests = [
        *(("GET", path, None) for path in ("/", "/api/run", "/images/small/0")),
        ("POST", "/api/show", {}),
        ("POST", "/api/undo", {"step": "none"}),
        ("POST", "/api/decide", {"labels": {0: 1}}),
    ]

    for method, path, body in requests:

        def status(**options):
            return client.request(method, path, json=body, **options).status_code  # noqa: B023

        assert [status(), status(params={"token": "sécret"})] == [403, 403]
        assert status(params=TOKEN, headers={"Host": "127.0.0.1.example.org"}) == 400
        assert not results.reviews_file.exists()
        assert status(params=TOKEN, headers={"Host": "localhost:9000"}) == 200


def test_nothing_but_the_reviews_images_and_classes_can_be_named(tmp_path):
    files = [save(tmp_path / f"{n}.png", noise((8, 8), n)) for n in range(2)]
    results = results_with_files(tmp_path, *files, held_out=[True, False])
    client, spot_check = client_for(results), client_for(results, spot_check=5)

    paths = ["/images/large/2", "/images/large/-1", "/static/%2e%2e/server.py", "/docs"]
    assert [client.get(path, params=TOKEN).status_code for path in paths] == [404] * 4
    assert spot_check.get("/images/large/1", params=TOKEN).status_code == 404
    for labels, status in (({0: 1, 2: 1}, 404), ({0: 3}, 422), ({0: -2}, 422), ({}, 422)):
        response = client.post("/api/decide", params=TOKEN, json={"labels": labels})
        assert response.status_code == status
    assert not results.reviews_file.exists()


def test_images_are_decoded_as_for_training_but_keep_their_shape(tmp_path):
    deep = save(tmp_path / "deep.tif", np.full((10, 30), 819, np.uint16))
    exif = Image.Exif()
    exif[274], exif[315] = 6, "A name"  # Turned by a quarter; the photographer.
    large = save(tmp_path / "large.jpg", Image.new("RGB", (2000, 1000), "red"), exif=exif)
    twelve_bits = Preprocessing(1, 28, white_level=4095)
    client = client_for(results_with_files(tmp_path, deep, large, preprocessing=twelve_bits))

    assert (picture(client, 0).size, picture(client, 0).getpixel((0, 0))) == ((30, 10), (51,) * 3)
    assert (picture(client, 1).size, picture(client, 1, "small").size) == ((800, 1600), (160, 320))
    assert (picture(client, 1, "full").size, picture(client, 1, "full").format) == (
        (1000, 2000),
        "PNG",
    )
    assert not picture(client, 1).getexif()


def test_another_file_under_an_images_name_is_never_shown(tmp_path):
    files = [save(tmp_path / f"{n}.png", np.full((8, 8), n + 1, np.uint8)) for n in range(2)]
    results = results_with_files(tmp_path, *files)
    results.cache.store({results.predictions.digests[0]: str(files[0])}, Preprocessing(1, 28))
    for file in files:
        save(file, np.full((8, 8), 200, np.uint8))
    client = client_for(results)

    assert picture(client, 0).getpixel((0, 0)) == (1, 1, 1)  # As the run had it.
    assert "moved or changed" in client.get("/images/large/1", params=TOKEN).json()["detail"]


@pytest.mark.parametrize("row", [0, 239])
def test_a_public_data_sets_images_are_found_by_their_names(finished, row):
    results = find_results(finished.folder)
    number = int(results.predictions.paths[row].removeprefix("train/"))

    shown = np.asarray(picture(client_for(results), row))

    assert np.array_equal(shown[..., 0], read_sample().train.images[number, 0])
