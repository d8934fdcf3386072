"""How sure each figure is, and what joining gave each site."""

import shutil

import numpy as np
import pytest
from PIL import Image

import fedltf
from client_app.tasks import TASKS
from fedltf_core.metrics import wilson_interval
from tests.support.browser import opened_cleanly
from tests.support.user_data import QUICK, cli, make_classes

pytestmark = pytest.mark.slow

JOB = (
    *QUICK,
    "data.image_size=12",
    "method=fedltf_plus",
    "finetune.rounds=0",
    "federation.min_images=1",
    "data=sites",
)
ODD = "<marquee>bag"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The south has never seen a bag."""
    root, names = tmp_path_factory.mktemp("sites"), (ODD, "boot", "trouser")
    make_classes(root / "sites/north", count=30, names=names)
    make_classes(root / "sites/south", count=30, start=30, kinds=("boot", "trouser"))
    make_classes(root / "test", count=20, start=100, names=names)
    return root


def test_joining_is_not_judged_on_test_images_of_no_site(root, tmp_path):
    data = (f"data.path={root / 'sites'}", f"data.test={root / 'test'}", "data.image_size=16")
    result = cli(
        "run", *JOB, *data, "report.draw=true", "report.tsne_images=0", f"output_dir={tmp_path}"
    )
    summary = fedltf.resume(tmp_path).summary

    north, south = summary["sites"]
    assert south["alone"] > 90  # On the test set it would miss every bag.
    assert (north["compared_images"], south["compared_images"]) == (90, 60)
    assert south["federated"] == south["holdout_agreement"]
    assert summary["test_accuracy"] > 90
    low, high = summary["interval"]
    assert (low, high) == wilson_interval(round(summary["test_accuracy"] * 0.6), 60)
    assert f"the 95% interval is {low:.1f}% to {high:.1f}%" in result.stdout
    model = fedltf.load_model(tmp_path)
    for each in summary["per_class"]:
        predicted = model.predict(root / "test" / each["name"], answer_all=True)
        assert (each["images"], each["recall"]) == (20, 5 * predicted.count(each["name"]))
    with opened_cleanly(tmp_path / "sites/south/report.html") as page:
        assert f"{south['alone']:.0f}% alone" in page.inner_text("h1")
        assert "could be chance" in page.inner_text("body")
        assert ODD in page.inner_text("body")
        assert "scan" not in page.content()
    with opened_cleanly(tmp_path / "report.html") as page:
        text = page.inner_text("body")
        assert "each of those could be chance" in text
        assert f"expect {low:.0f}% to {high:.0f}%" in text
        assert text.index("What to do next") < text.index("Accuracy against the share answered")


def test_without_a_test_set_both_scores_are_on_the_sites_held_out_labels(root, tmp_path):
    data = (f"data.path={root / 'sites'}", "data.holdout=0.3", "data.image_size=16")
    summary = fedltf.run(*JOB, *data, f"output_dir={tmp_path}").summary

    assert sum(each["images"] for each in summary["per_class"]) == 27 + 18
    assert summary["interval"][0] < summary["holdout_agreement"] <= summary["interval"][1]
    for site in summary["sites"]:
        assert site["federated"] == site["holdout_agreement"]
        page = (tmp_path / "sites" / site["name"] / "report.html").read_text()
        assert (
            f"{site['federated']:.0f}% from the shared model, and {site['alone']:.0f}% alone"
            in page
        )
        assert f"against {site['held_out']} of this site" in page


def test_the_score_without_leaked_images_stands_beside_the_other(root, tmp_path):
    test = shutil.copytree(root / "test", tmp_path / "test")
    for number in range(10):  # Under the wrong label, so that the two scores must differ.
        shutil.copy(root / f"sites/north/boot/scan{number}.png", test / "trouser")
    job = (*JOB, f"data.path={root / 'sites'}", "data.image_size=28")
    clean = fedltf.run(
        *job, f"data.test={root / 'test'}", f"output_dir={tmp_path / 'clean'}"
    ).summary
    result = cli("run", *job, f"data.test={test}", f"output_dir={tmp_path / 'leaky'}")
    leaky = fedltf.resume(tmp_path / "leaky").summary

    assert clean["leaks"] is None
    assert leaky["leaks"]["images"] == 10
    assert (
        leaky["leaks"]["test_accuracy_without"] == clean["test_accuracy"] > leaky["test_accuracy"]
    )
    assert f"Without them the accuracy is {clean['test_accuracy']:.0f}%" in result.stdout


def test_any_method_warns_of_a_class_far_below_the_others(root, tmp_path):
    test = shutil.copytree(root / "test", tmp_path / "test")
    make_classes(test, count=60, start=200, kinds=["trouser"], names=["boot"])
    data = (f"data.path={root / 'sites'}", f"data.test={test}", "data.image_size=12")
    fedavg = ("method=fedavg", "model=wavelet_cnn", "train.batch_size=8", "train.rounds=3")

    summary = fedltf.run(
        *QUICK, *fedavg, "data=sites", *data, f"output_dir={tmp_path / 'run'}"
    ).summary

    assert summary["weak_classes"] == ["boot"]
    assert (recall := summary["per_class"][1]["recall"]) <= 25
    assert any(
        f"The recall of boot ({recall:.0f}%) is far below" in text for text in summary["warnings"]
    )


@pytest.mark.parametrize(
    ("task", "name", "change"),
    [
        ("holdout", "agreement", lambda counts: counts * np.array([[1], [1], [10]])),
        ("holdout", "agreement", lambda counts: -counts),
        ("holdout", "confidences", lambda counts: counts + 1e308),
        ("alone", "correct", lambda count: count - 0.5),
    ],
)
def test_counts_that_cannot_be_right_are_refused(root, tmp_path, monkeypatch, task, name, change):
    honest = TASKS[task]

    def miscounting(job):
        report = honest(job)
        if job.order.site == "south":
            report.statistics[name] = change(report.statistics[name])
        return report

    monkeypatch.setitem(TASKS, task, miscounting)
    with pytest.raises(fedltf.RunError, match="south: its counts cannot be right"):
        fedltf.run(
            *JOB, f"data.path={root / 'sites'}", "data.image_size=8", f"output_dir={tmp_path}"
        )


def test_a_stray_class_and_copies_at_another_site_are_warned_of(root, tmp_path):
    sites = shutil.copytree(root / "sites", tmp_path / "sites")
    make_classes(sites / "north", count=2, start=300, kinds=["bag"], names=["stray"])
    Image.open(sites / "north/boot/scan0.png").save(sites / "south/boot/copy.jpg", quality=90)

    result = fedltf.run(
        *JOB, f"data.path={sites}", "data.holdout=0", f"output_dir={tmp_path / 'run'}"
    )

    said = " ".join(result.summary["warnings"])
    assert "under 5 training images of stray" in said
    assert "south/boot/copy.jpg (near-duplicate of north/boot/scan0.png)" in said
