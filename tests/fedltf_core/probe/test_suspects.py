"""The list of doubtful labels."""

from html.parser import HTMLParser

import pytest
import torch

import fedltf
from fedltf_core.probe.alone import estimate_by_model
from fedltf_core.probe.suspects import score_labels
from tests.support.probe import site_of
from tests.support.user_data import (
    KINDS,
    QUICK,
    all_suspects,
    cli,
    make_classes,
    pictures,
    read_csv,
    refusal,
    save,
)

PROBE = (*QUICK, "pretrain.rounds=0", "finetune.rounds=0")


@pytest.fixture(scope="module")
def mislabelled(tmp_path_factory):
    """80 pictures of each kind, every fourth in another kind's folder and named `wrong`."""
    root, kinds = tmp_path_factory.mktemp("mislabelled"), list(KINDS)
    for position, kind in enumerate(kinds):
        for number in range(80):
            shift = 0 if number % 4 else 1 + number // 4 % 2
            name = f"{'wrong' if shift else 'right'}-{kind}-{number}.png"
            save(root / kinds[(position + shift) % 3] / name, pictures(kind)[number])
    return root


@pytest.fixture(scope="module")
def memoriser(mislabelled, tmp_path_factory):
    return fedltf.run(
        *(*QUICK, "method=fedavg", "data=folder", f"data.path={mislabelled}", "data.holdout=0"),
        *("partition.sites=1", "train.rounds=1", "train.local_epochs=35", "train.batch_size=32"),
        f"output_dir={tmp_path_factory.mktemp('memoriser')}",
    )


def assert_finds_the_wrong_labels(rows):
    scores = [float(row["score"]) for row in rows]
    assert scores == sorted(scores, reverse=True)
    assert 0 <= scores[-1] <= scores[0] <= 1
    assert sum("wrong" in row["path"] for row in rows[:60]) >= 54
    flagged = [row for row in rows if row["flagged"] == "true"]
    assert 48 <= len(flagged) <= 72
    assert sum(f"wrong-{row['suggested_label']}" in row["path"] for row in flagged) >= 48


def test_a_model_that_memorised_the_noise_does_not_hide_it(memoriser, mislabelled):
    files = sorted(mislabelled.glob("*/wrong*"))
    assert fedltf.load_model(memoriser.folder).predict(files) == [f.parent.name for f in files]

    assert_finds_the_wrong_labels(all_suspects(memoriser.folder))
    assert memoriser.summary["sites"][0]["estimated_noise_rate"] == pytest.approx(0.25, abs=0.06)


def test_nor_does_a_last_layer_that_memorised_it(mislabelled, tmp_path):
    data = ("data=folder", f"data.path={mislabelled}", "partition.sites=1")
    result = fedltf.run(*PROBE, *data, "probe.local_epochs=100", f"output_dir={tmp_path}")
    assert_finds_the_wrong_labels(all_suspects(result.folder))


def test_audit_does_the_same_with_a_saved_model(memoriser, mislabelled, tmp_path):
    model, data = (
        memoriser.folder / "model.safetensors",
        ("data=folder", f"data.path={mislabelled}"),
    )

    assert cli("audit", model, *data, "--out", tmp_path / "named.csv").exit_code == 0
    assert (
        cli("audit", memoriser.folder, "device=cpu", "--out", tmp_path / "own.csv").exit_code == 0
    )

    assert read_csv(tmp_path / "named.csv") == all_suspects(memoriser.folder)
    assert read_csv(tmp_path / "own.csv") == all_suspects(memoriser.folder)
    assert "wrong-" in (tmp_path / "named.html").read_text()


def test_audit_refuses_what_the_model_cannot_judge(memoriser, tmp_path):
    make_classes(tmp_path / "images", 2, names=("bag", "boot", "hat"))
    (table := tmp_path / "labels.csv").write_text("path,label\n")
    for overrides, message in [
        (("data=folder", f"data.path={tmp_path / 'images'}"), "does not know: hat"),
        (("data=sample",), "does not know: T-shirt"),
        (("probe.lr=1",), "cannot affect `fedltf audit`"),
    ]:
        assert message in refusal(
            "audit", memoriser.folder, *overrides, "--out", tmp_path / "a.csv"
        )
    assert "would overwrite" in refusal(
        "audit", memoriser.folder, "data=table", f"data.labels={table}", "--out", table
    )


def test_clean_labels_are_left_alone_even_in_a_rare_class(tmp_path):
    make_classes(tmp_path / "images", 200, kinds=("bag", "trouser"))
    make_classes(tmp_path / "images", 4, kinds=("boot",))
    data = ("data=folder", f"data.path={tmp_path / 'images'}")

    rows = all_suspects(fedltf.run(*PROBE, *data, f"output_dir={tmp_path / 'run'}").folder)

    flagged = [row["given_label"] for row in rows if row["flagged"] == "true"]
    assert len(rows) == 404
    assert len(flagged) <= 8
    assert flagged.count("boot") <= 1


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_the_page_and_in_a_spreadsheet(tmp_path):
    names = ("=1+1", "<script>alert(1)<script>", "boots & {{ 7*7 }}")
    root = make_classes(tmp_path / "images", 80, names=names)
    for number in range(90, 106):
        save(root / names[0] / f'"><img src=x>{number}.png', pictures("boot")[number])
    save(root / "_unlabelled" / "\udcff.png", pictures("trouser")[99])
    data = ("data=folder", f"data.path={root}", "partition.sites=1")

    site = fedltf.run(*PROBE, *data, f"output_dir={tmp_path / 'run'}").folder / "sites/site-00"

    worst, page = read_csv(site / "suspects.csv")[0], Page(site / "suspects.html")
    assert worst["path"].startswith('./=1+1/"><img src=x>')
    assert (worst["given_label"], worst["suggested_label"]) == ("'=1+1", names[1])
    assert all(name in page.text for name in (*names, '"><img src=x>'))
    assert "script" not in dict(page.tags)
    sources = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert len(sources) >= 2
    assert all(source.startswith("data:image/jpeg") for source in sources)


@pytest.mark.parametrize("labels", [[0], [0] * 9, [0, 1] * 4, [-1] * 6, [2, -1] * 6])
@pytest.mark.parametrize("features", [torch.zeros, torch.eye])
def test_degenerate_sites_get_finite_scores(labels, features):
    count = len(labels)
    site = site_of(features(count, 4), torch.tensor(labels), 3)
    estimate = estimate_by_model(site, torch.zeros(count, 3), trained_on=9)
    label_scores = score_labels(estimate, site.labels)
    assert ((label_scores.scores >= 0) & (label_scores.scores <= 1)).all()
