import shutil
from types import SimpleNamespace

import pytest

import fedltf
from tests.support.browser import chromium
from tests.support.user_data import QUICK, make_classes, pictures, save

NAMES = ("<img src=x onerror=alert(1)>", "=boot", "trouser é")


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run on two sites' folders, whose names try to be markup and formulas."""
    root = tmp_path_factory.mktemp("review")
    images = root / "images"
    for position, site in enumerate(("north", "<b>south")):
        make_classes(images / site, 14, start=14 * position, names=NAMES)
    save(images / "north" / NAMES[2] / "<i>a boot.png", pictures("boot")[99])
    overrides = (*QUICK, "method=fedavg", "data=sites", f"data.path={images}", "data.image_size=8")
    folder = fedltf.run(*overrides, f"output_dir={root / 'run'}", quiet=True).folder
    return SimpleNamespace(images=images, overrides=overrides, folder=folder, classes=NAMES)


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained.folder, tmp_path / "my run")


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched
