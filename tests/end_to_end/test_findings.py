"""Train on several findings in an image, or on grades, and use the model."""

import json
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scipy.special import expit
from sklearn.metrics import cohen_kappa_score, roc_auc_score

import fedltf
from fedltf.review.results import find_results
from fedltf_core.storage.reviews import read_reviews
from tests.support.browser import chromium
from tests.support.findings import FINDINGS, FROZEN, joined, make_findings
from tests.support.nodes import NAMES, Deployed
from tests.support.review import press, served, settled, tab
from tests.support.runs import NO_REPORT, summary_of
from tests.support.user_data import all_suspects, cli, noise, read_csv, refusal, save, write_table

NIH = (
    "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position,"
    "OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],"
)
CHEXPERT = (
    "Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Enlarged Cardiomediastinum,Cardiomegaly,"
    "Lung Opacity,Lung Lesion,Edema,Consolidation,Pneumonia,Atelectasis,Pneumothorax,"
    "Pleural Effusion,Pleural Other,Fracture,Support Devices"
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Two sites. Of the north's bags every fifth is missed, and the south records no trousers."""
    root = tmp_path_factory.mktemp("findings")
    paths, true = make_findings(root, 360)
    given, is_north = true.copy(), np.arange(360) % 2 == 0
    given[np.flatnonzero(true[:300, 0] & is_north[:300])[::5], 0] = False
    given[:300, 2] &= is_north[:300]
    rows = [
        {"path": path, "label": joined(marks), "site": "north" if is_north[row] else "south"}
        | ({"split": "train"} if row < 300 else {"split": "test", "site": ""})
        for row, (path, marks) in enumerate(zip(paths, given, strict=True))
    ]
    table = write_table(root / "labels.csv", rows)
    said = cli("train", table, *FROZEN, f"output_dir={root / 'run'}")
    assert said.exit_code == 0, said.output
    missed = {paths[row] for row in np.flatnonzero(true[:, 0] & ~given[:, 0])}
    tested = [root / path for path in paths[300:]]
    return SimpleNamespace(
        table=table,
        run=root / "run",
        said=said.stdout,
        missed=missed,
        tested=tested,
        true=true[300:],
    )


def bag_labels(run):
    return sum(row["given_label"] == "bag" for row in all_suspects(run))


def test_a_run_reports_each_findings_figures_and_suspects(trained):
    summary, model = summary_of(trained.run), fedltf.load_model(trained.run)
    areas = roc_auc_score(trained.true, model.predict_proba(trained.tested), average=None)
    bag, boot, _ = summary["per_class"]

    assert [each["auroc"] for each in summary["per_class"]] == pytest.approx(areas, abs=0.005)
    assert summary["mean_auroc"] > 0.97
    share = len(trained.missed) / (bag_labels(trained.run) + len(trained.missed))
    assert bag["missed_labels"] == pytest.approx([share, share], abs=0.03)
    assert boot["missed_labels"] == pytest.approx([0, 0], abs=0.03)
    assert bag["threshold"] == model.thresholds["bag"] != 0.5
    for text in (trained.said, (trained.run / "report.html").read_text()):
        assert f"mean AUROC over the findings is {summary['mean_auroc']:.3f}" in text
        assert "Missed labels" in text
    flagged = [row for row in all_suspects(trained.run) if row["flagged"] == "true"]
    found = {row["path"] for row in flagged if row["suggested_label"] == "bag"} & trained.missed
    assert len(found) >= 0.8 * max(len(trained.missed), len(flagged))


def test_the_command_python_and_onnx_give_the_same_findings(trained, tmp_path):
    model, table, graph = fedltf.load_model(trained.run), tmp_path / "out.csv", tmp_path / "m.onnx"
    cli("predict", trained.run, *trained.tested, "--probabilities", "--answer-all", "--out", table)
    cli("export", trained.run, "--format", "onnx", "--out", graph)
    session = onnxruntime.InferenceSession(graph)
    pixels = np.stack([model.pixels(each) for each in trained.tested]).astype(np.float32) / 255
    probabilities = expit(session.run(None, {"pixels": pixels})[0])
    thresholds = json.loads(session.get_modelmeta().custom_metadata_map["finding_thresholds"])

    rows, labels = read_csv(table), model.predict(trained.tested, answer_all=True)

    assert (
        [row["label"] for row in rows] == labels == list(map(joined, probabilities >= thresholds))
    )
    printed = [[float(row[f"probability_{name}"]) for name in FINDINGS] for row in rows]
    assert np.allclose(printed, probabilities, atol=1e-3)
    right = 100 * ((probabilities >= thresholds) == trained.true).mean()
    evaluated = json.loads(cli("evaluate", trained.run, "--json").stdout)["test_accuracy"]
    assert summary_of(trained.run)["test_accuracy"] == evaluated == round(right, 2)
    wanted = "--sensitivity", "bag=0.95", "--sensitivity", "boot=0.9"
    said = cli("predict", trained.run, *trained.tested, *wanted, "--out", table).stderr
    found = np.array([[name in row["label"] for name in FINDINGS] for row in read_csv(table)])
    assert ((found & trained.true).sum(axis=0) >= 0.9 * trained.true.sum(axis=0)).all()
    assert ("is bag from a" in said, "is boot from a" in said) == (True, True)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("method=fedavg", "method=fedavg"),
        ("finetune.rounds=2", "training the backbone"),
        ("privacy.epsilon=3", "privacy.epsilon"),
        ("noise=symmetric", "noise=symmetric"),
    ],
)
def test_what_cannot_learn_findings_says_so_before_it_starts(trained, tmp_path, override, cause):
    said = refusal("train", trained.table, *FROZEN, override, f"output_dir={tmp_path / 'run'}")

    assert f"several findings each, and {cause}" in " ".join(said.split())
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_findings_are_reviewed_and_spot_checked_on_the_page_and_trained_on(trained, tmp_path):
    results = find_results(trained.run)
    with chromium() as browser:
        with served(results) as url, tab(browser, url) as page:
            first = page.inner_text("#path")
            assert (page.inner_text("#question"), first in trained.missed) == (
                "Is there bag?",
                True,
            )
            had_boot = (
                page.get_attribute("[role=switch]:has-text('boot')", "aria-checked") == "true"
            )
            page.click("[role=switch]:has-text('boot')")
            assert settled(page).inner_text("#path") == first
            press(page, "a")
            second = page.inner_text("#path")
            press(page, "x")
        with served(results, spot_check=2) as url, tab(browser, url) as page:
            for key in (*"pneumothorax", "Enter"):  # As one types a class in a spot check.
                page.keyboard.press(key)
                page.evaluate("window.skew += 120")
            assert "came too soon" in settled(page).inner_text("#status")
            press(page, "1", "3", "2", "3", "Enter", "Enter")
            assert "spot check of 2 held-out images" in page.inner_text("#result")
    reviews = {review.path: review.label for review in read_reviews(results.reviews_file)}
    assert list(reviews.values()) == [f"bag=1|boot={not had_boot:d}", "", "bag|boot", "No Finding"]

    again = tmp_path / "again"
    summary, _ = fedltf.train(
        trained.table, f"output_dir={again}", from_run=trained.run, quiet=True
    )
    cli("review", trained.run, "--export", exported := tmp_path / "corrected.csv")

    rows = {row["given_label"]: row["score"] for row in all_suspects(again) if row["path"] == first}
    assert (rows.pop("bag"), rows.pop("no boot" if had_boot else "boot")) == ("0.000000",) * 2
    assert (summary["reviewed"], summary["spot_check"]["images"]) == (3, 2)
    labels = {row["path"]: row["label"] for row in read_csv(exported)}
    assert ("bag" in labels[first], second in labels) == (True, False)
    assert sum("trouser" not in x and "=" in x for x in labels.values()) >= 148


def test_deployed_sites_with_different_findings_train_under_secure_sums(tmp_path):
    for name in NAMES:
        (tmp_path / "images" / name).mkdir(parents=True)
    sites = Deployed(tmp_path)
    for seed, (name, recorded) in enumerate(
        zip(NAMES, [(1, 1, 0), (0, 1, 1), (1, 1, 1)], strict=True)
    ):
        paths, marks = make_findings(folder := tmp_path / "images" / name, 150, seed)
        rows = [
            {"path": p, "label": joined(x * recorded)} for p, x in zip(paths, marks, strict=True)
        ]
        sites.configs[10 + seed]["labels"] = str(write_table(folder / "labels.csv", rows))
    paths, true = make_findings(tmp_path / "new", 60, seed=8)

    summary = summary_of(run := sites.train(*FROZEN, "finetune.rounds=0"))

    assert (summary["predicts"], summary["privacy"]["secure_aggregation"]) == ("findings", True)
    assert [x["images"] + x["images_without"] for x in summary["per_class"]] == [300, 450, 300]
    assert "a finding that this site alone records" in " ".join(sites.questions()["north"].split())
    for model in (run, sites.sites["north"].path):
        found = fedltf.load_model(model).predict_proba([tmp_path / "new" / path for path in paths])
        assert roc_auc_score(true, found) > 0.97
    assert fedltf.load_model(model).thresholds == fedltf.load_model(run).thresholds


@pytest.mark.parametrize("header", [NIH, CHEXPERT], ids=["nih", "chexpert"])
def test_the_chest_x_ray_sets_train_unedited_with_patients_as_groups(tmp_path, header):
    draws, lines = np.random.default_rng(0), [header]
    for row in range(120):
        patient, age, sex = row // 3, 30 + row // 3, "MF"[row // 3 % 2]
        if header == NIH:
            path = f"images/{(name := f'{patient:08}_{row % 3:03}.png')}"
            label = joined(draws.random(3) < 0.4, ("Effusion", "Edema", "Pleural_Thickening"))
            lines.append(
                f"{name},{label},{row % 3},{patient},{age},{sex},PA,2500,2048,0.143,0.143,"
            )
        else:
            path = f"train/patient{patient:05}/study{row % 3}/view1_frontal.jpg"
            marks = draws.choice(["", "", "1.0", "0.0", "-1.0"], 13).tolist()
            marks = ["1.0", *[""] * 13] if row % 10 == 0 else ["", *marks]
            view = "Frontal,AP" if row % 4 else "Lateral,"
            lines.append(f"CheXpert-v1.0-small/{path},{sex},{age},{view},{','.join(marks)}")
        save(tmp_path / "set" / path, noise((16, 16), row))
    (table := tmp_path / "set/train.csv").write_text("\n".join(lines))

    summary, run = fedltf.train(
        table, *FROZEN, NO_REPORT, f"output_dir={tmp_path / 'run'}", quiet=True
    )

    expected = (
        ["Edema", "Effusion", "Pleural_Thickening"] if header == NIH else header.split(",")[6:]
    )
    assert summary["classes"] == sorted(expected)
    assert len(set(find_results(run).predictions.groups.tolist())) == 40


def test_grades_get_a_kappa_a_threshold_for_this_grade_or_worse_and_far_suspects_first(tmp_path):
    draws = np.random.default_rng(0)
    true = draws.integers(4, size=400)
    given = np.where(np.arange(400) < 30, (true + draws.integers(1, 4, 400)) % 4, true)
    rows = [
        {"path": f"{row}.png", "label": label, "split": "train" if row < 300 else "test"}
        for row, label in enumerate(given)
    ]
    for row, grade in enumerate(true):
        pixels = noise((16, 16), row, most=90)
        pixels[: 4 * grade] += 70
        save(tmp_path / f"{row}.png", Image.fromarray(pixels))
    table, tested = (
        write_table(tmp_path / "labels.csv", rows),
        [tmp_path / r["path"] for r in rows[300:]],
    )
    frozen = *FROZEN, "finetune.rounds=0", "data.ordered=true", f"output_dir={tmp_path / 'run'}"

    summary, run = fedltf.train(table, *frozen, quiet=True)

    model = fedltf.load_model(run)
    predicted = np.array(model.predict(tested, answer_all=True), int)
    kappa = cohen_kappa_score(true[300:], predicted, weights="quadratic")
    assert summary["kappa"] == pytest.approx(kappa, abs=1e-4)
    assert "quadratic kappa" in (run / "report.html").read_text()
    half = np.array(model.predict(tested, sensitivity={"2": 0.5}, answer_all=True), int)
    assert (half >= 2)[true[300:] >= 2].mean() == pytest.approx(0.5, abs=0.2)
    flagged = [row for row in all_suspects(run) if row["flagged"] == "true"]
    steps = [abs(int(row["given_label"]) - int(row["suggested_label"])) for row in flagged]
    assert (steps[0], steps[-1]) == (3, 1)
