import pytest
from PIL import Image

from fedltf_core.errors import DataError
from fedltf_core.training.memory import check_classes_fit
from server_app.planning import preflight
from tests.support.runs import settings_for


def check(classes, images, gigabytes):
    return check_classes_fit(classes, 2048, memory=gigabytes * 1e9, largest_site=images)


def test_classes_that_fit_pass_and_a_tight_fit_is_warned_of():
    assert check(1000, 20_000, 8) == check(100, 10**6, 1) == []
    assert "need about 1.9 GB" in check(1000, 20_000, 2)[0]
    assert "need about 9.7 GB" in check(5000, 10_000, 64)[0]


@pytest.mark.parametrize(("classes", "images"), [(5000, 10_000), (1000, 10**6)])
def test_classes_that_will_not_fit_are_refused(classes, images):
    with pytest.raises(DataError, match=rf"{classes:,} classes.*there are 8.0 GB"):
        check(classes, images, 8)


def test_a_run_is_refused_before_it_starts(tmp_path):
    for number in range(130):
        (folder := tmp_path / "images" / f"class{number}").mkdir(parents=True)
        Image.new("L", (8, 8), number).save(folder / "a.png")
    data = ("data=folder", f"data.path={tmp_path / 'images'}", "partition.sites=1")
    settings = settings_for("method=fedavg", *data, f"output_dir={tmp_path / 'run'}")
    with pytest.raises(DataError, match="130 classes"):
        preflight.preflight(settings, memory=800_000_000)
