"""Files that a release wrote. They must keep opening, so never write them again."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fedltf
from client_app.site.approvals import Approvals
from client_app.site.folder import SiteStore
from client_app.site.secure_runs import latest_peers
from fedltf.deploy.layout import ServerFolder
from fedltf.deploy.server_status import server_status
from fedltf.deploy.toml_files import SiteFile, read_toml
from fedltf.review.decisions import UNDECIDED, Decisions
from fedltf.review.spot_check import draw_spot_check
from fedltf_core.data.public.sample import read_sample
from fedltf_core.names import without_files
from fedltf_core.privacy import peers
from fedltf_core.privacy.account import AccountTerms, RunAccount, spent_epsilon, spent_unit
from fedltf_core.settings.groups import PrivacySettings
from fedltf_core.storage.files import read_tensors
from fedltf_core.storage.migrations import migrated_warning
from fedltf_core.storage.predictions import Predictions
from fedltf_core.storage.reviews import match_reviews, read_reviews
from server_app.records.run_folder import RunFolder
from tests.support.findings import make_findings
from tests.support.runs import ROOT, metrics_of
from tests.support.user_data import make_copied_classes, pictures

V1 = ROOT / "tests/stored/v1"


# 84.00% and 87.45% of 2,000.
@pytest.mark.parametrize(("folder", "right"), [("v1", 1680), ("v1/wavelets", 1749)])
def test_a_version_1_model_scores_what_its_run_reported(folder, right):
    model, test = fedltf.load_model(ROOT / "tests/stored" / folder), read_sample().test

    labels = model.predict(test.images)

    truths = [model.classes[label] for label in test.labels]
    assert sum(map(str.__eq__, labels, truths)) == right


# Each keeps its last checkpoint alone, and none of the sites' caches, which can be rebuilt.
@pytest.mark.parametrize(
    ("name", "stopped_at"),
    [
        ("plus-stopped-in-probe", "after pretrain"),
        ("plus-stopped-in-finetune", "after finetune round 1"),
    ],
)
def test_a_stopped_fedltf_plus_run_goes_on_with_what_its_sites_kept(tmp_path, name, stopped_at):
    summary, folder = fedltf.resume(shutil.copytree(V1 / name, tmp_path / "run"), quiet=True)

    lines = metrics_of(folder)
    assert summary["status"] == "completed"
    assert stopped_at in summary["resumes"][0]
    assert [(line["phase"], line["round"], line["sites"]) for line in lines] == [
        (phase, number, ["site-00", "site-01"])
        for phase, number in [("probe", 1), ("finetune", 1), ("finetune", 2)]
    ]
    assert not [each for each in summary["warnings"] if "afresh" in each or "lacks" in each]
    assert any("starts again" in each for each in summary["warnings"]) == name.endswith("probe")
    assert all(site["estimated_noise_range"] for site in summary["sites"])


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_a_deployment_gets_the_safe_values_and_an_earlier_one_says_so_once(
    tmp_path, capsys, version
):
    folder = shutil.copytree(V1.parent / version / "deployment", tmp_path / "deployment")

    for _ in range(2):
        server = ServerFolder.of(folder).read()
        site = read_toml(folder / "sites/north/site.toml", SiteFile)

        assert (server.address, server.control_port) == ("fl.example.org:9443", 9093)
        assert (site.server, site.site) == ("fl.example.org:9443", "north")
        assert (site.data_path, site.labels, site.work_dir, site.min_images) == ("", "", "work", 5)
        policy = site.policy
        assert (policy.secure_aggregation, policy.approve, server.trial) == (
            True,
            "on-change",
            False,
        )
    earlier = 2 * (version != "v3")
    assert capsys.readouterr().err.count("from an earlier FedLTF") == earlier
    assert len(list(folder.rglob("*.before-upgrade"))) == earlier


@pytest.mark.parametrize(
    ("lines", "peers_of_two"),
    [
        ("secure-aggregation = false\nmin-peers = 3", 2),
        ("secure-aggregation = true\nmin-peers = 3", 3),
    ],
)
def test_an_earlier_site_keeps_what_its_operator_chose(tmp_path, lines, peers_of_two):
    text = (V1.parent / "v2/deployment/sites/north/site.toml").read_text()
    text = text.replace('"always"', '"ask"').replace("min-images = 5", "min-images = 1")
    text = text.replace("# data.columns", "data.columns").replace("path = ''", r"path = 'a\b'")
    (file := tmp_path / "site.toml").write_text(f"{text}max-epsilon = 4\n{lines}\n")

    site, again = read_toml(file, SiteFile), read_toml(file, SiteFile)

    assert site == again
    assert (site.min_images, site.data_path, site.data.columns.group) == (1, r"a\b", "patient_id")
    assert (site.policy.approve, site.policy.max_epsilon) == ("ask", 4)
    assert site.policy.peers_needed(2) == peers_of_two


def test_a_stopped_run_on_data_with_copies_keeps_the_holdout_that_it_began_with(tmp_path):
    images = make_copied_classes(tmp_path / "images")
    folder = shutil.copytree(V1 / "stopped-with-copies", tmp_path / "run")
    for file in (folder / "config.yaml", *folder.glob("sites/*/state/manifest.json")):
        file.write_text(file.read_text().replace("/data/images", str(images)))
    config = shutil.copytree(folder, tmp_path / "altered") / "config.yaml"
    config.write_text(config.read_text().replace("\ndata:", "\ndata:\n  near_duplicates: true"))

    summary, _ = fedltf.resume(folder, quiet=True)

    assert (summary["status"], summary["sites"][0]["held_out"]) == ("completed", 18)
    # The checkpoint has a hash of the holdout, which keeping the copies together would change.
    with pytest.raises(fedltf.DataError, match="data has changed"):
        fedltf.resume(config.parent, quiet=True)


def test_a_version_2_run_keeps_its_bicubic_filter_in_the_decoder_and_the_backbone():
    folder, test = ROOT / "tests/stored/v2", read_sample().test
    model, settings = fedltf.load_model(folder), RunFolder(folder).read_settings()

    labels = model.predict(test.images)

    truths = [model.classes[label] for label in test.labels]
    assert sum(map(str.__eq__, labels, truths)) == 891  # The 44.55% that its run reported.
    assert (settings.data.interpolation, settings.model.input_size) == ("bicubic", 40)


def test_a_sites_predictions_and_reviews_name_the_same_images():
    folder = V1 / "reviewed-site"
    images = Predictions.load(folder)
    matches = match_reviews(read_reviews(folder / "reviews.csv"), images.paths, images.digests)

    assert (images.classes, images.preprocessing.shape) == (["bag", "boot", "trouser"], (1, 8, 8))
    assert (len(images), int(images.held_out.sum())) == (24, 2)
    assert {images.paths[row]: (r.label, r.decision) for row, r in matches.by_row.items()} == {
        "bag/scan0.png": ("bag", "keep"),
        "bag/scan1.png": ("boot", "relabel"),
        "bag/scan2.png": ("", "exclude"),
    }


def test_a_version_1_privacy_account_keeps_its_charge_and_its_release(tmp_path):
    records = shutil.copytree(V1 / "records", tmp_path / "records")
    terms = AccountTerms(privacy=PrivacySettings(epsilon=1), peers=None, reading="0" * 64)

    again = RunAccount(records, "first-run", terms).release("private_votes", dict)

    assert again["votes"].tolist() == [[94.625, -6.125], [-7.625, 96.5625]]
    assert spent_epsilon(records, 1e-5) == pytest.approx(0.19504, abs=1e-5)
    assert spent_unit(records) == "image"


def test_version_1_records_of_secure_sums_keep_the_key_the_peers_and_a_runs_terms(tmp_path):
    records = shutil.copytree(V1 / "records", tmp_path / "records")
    # The public half of the sample's private key, which is all zeros.
    own = bytes.fromhex("3b6a27bcceb6a42d62a3a8d02a6f0d73653215771de243a63ac048a18b59da29")
    sites = {"north": own, "south": b"s" * 32, "west": b"w" * 32}

    assert peers.accepted_peers(records) == {"south": peers.fingerprints(sites)["south"]}
    assert peers.own_fingerprint(records) == peers.fingerprints(sites)["north"]
    with pytest.raises(peers.SecureSumError, match="differs in east"):
        peers.join_set(records, "first-run", "north", sites | {"east": b"e" * 32}, min_peers=3)
    with pytest.raises(peers.SecureSumError, match="other weights"):
        peers.hold_weighting(records, "first-run", "supervised", 71)


def test_version_1_records_keep_a_sites_approval_and_its_latest_peers():
    (request,) = Approvals(V1 / "records").granted().values()

    assert (request.text, request.run, request.terms) == (
        "Method   fedavg on lenet5",
        "first-run",
        None,
    )
    assert latest_peers(V1 / "records") == {"south": "1111-2222"}


def test_version_2_records_keep_the_terms_of_a_yes_the_images_and_the_unit_of_epsilon():
    records = V1.parent / "v2/records"
    first, _ = Approvals(records).granted().values()

    assert (first.terms.classes, first.settled.classes) == ([], ["bag", "boot", "trouser"])
    assert first.allows(first.settled)
    assert (spent_epsilon(records, 1e-5), spent_unit(records)) == (2, "group")
    (file,) = records.glob("images/*")
    assert read_tensors(file)[0]["images"].shape == (24, 4)


def test_a_submitted_run_that_was_cut_off_is_still_known(tmp_path):
    folder = shutil.copytree(V1.parent / "v2/deployment", tmp_path / "deployment")
    (run,) = server_status(folder)["runs"]
    assert (run["folder"], run["status"]) == ("/runs/first-run", "cut off")


def test_version_1_predictions_can_be_spot_checked_on_their_holdout_alone():
    images = Predictions.load(V1 / "reviewed-site")

    assert sorted(draw_spot_check(images, 100)) == images.held_out.nonzero()[0].tolist()


def test_a_version_1_estimate_keeps_its_logits_its_mix_and_its_noise():
    site = V1 / "plus-stopped-in-finetune/sites/site-00"
    stored, estimate = load_file(site / "opinion.safetensors"), SiteStore(site).estimate()

    with_mix = (estimate.logits + estimate.mix.log()).softmax(dim=1)
    torch.testing.assert_close(with_mix, stored["logits"].softmax(dim=1))
    assert torch.equal(estimate.transition_matrix, stored["confusion"])


def test_a_run_that_was_scored_by_folds_keeps_its_settings_groups_and_estimate():
    settings, site = RunFolder(V1.parent / "v3").read_settings(), V1.parent / "v2/folded-site"
    images, estimate = Predictions.load(site), SiteStore(site).estimate()

    assert (settings.scored_by_folds, settings.data.look_alikes) == (True, True)
    assert (len(images), int(images.unseen.sum()), len(draw_spot_check(images, 100))) == (
        54,
        54,
        18,
    )
    assert estimate.logits.argmax(dim=1).tolist() == images.predicted.tolist()
    assert not RunFolder(V1.parent / "v2").read_settings().data.look_alikes


def test_a_version_3_model_keeps_its_thresholds_its_axes_and_a_sites_own_layer():
    run = V1.parent / "v3/released"
    shared, own = fedltf.load_model(run), fedltf.load_model(run / "sites/west")
    said = json.loads((run / "expected.json").read_text())
    images = [*pictures("boot")[500:503], 255 * np.eye(28, dtype=np.uint8)]

    assert (shared.predict(images), own.predict(images)) == (said["shared"], said["own"])
    assert shared.threshold("boot", 0.9) == pytest.approx(said["threshold"])
    assert shared.even_classes is said["even_classes"]


def test_an_earlier_model_labels_every_image_and_says_how_to_get_thresholds():
    model = fedltf.load_model(V1 / "model.safetensors")

    assert None not in model.predict([255 * np.eye(28, dtype=np.uint8)])
    with pytest.raises(fedltf.DataError, match="Train again"):
        model.threshold(model.classes[0], 0.9)


@pytest.mark.parametrize(
    "warning",
    [
        "The data has problems: a b.png (empty). The run folder's problems.csv lists them all.",
        "The test set has problems: a b.png (empty).",
        "Reviews that name no training image are left out (1): a b.png. Write each path as",
        "Files have changed since their review, which still applies (1): a b.png. Review them.",
        "1,200 files look like masks, such as a b.png. A private run leaves none out.",
    ],
)
def test_an_earlier_warning_reaches_a_report_without_its_files(warning):
    shown = without_files(migrated_warning(warning))

    assert warning.startswith(shown.rstrip("."))
    assert len(shown) > 20
    assert "a b" not in shown


def test_a_model_of_findings_opens_with_its_predictions_and_reviews(tmp_path):
    run = V1.parent / "v3/findings"
    model, paths = fedltf.load_model(run), make_findings(tmp_path, 6, seed=1)[0]
    said = json.loads((run / "expected.json").read_text())
    decisions = Decisions(Predictions.load(run), run / "reviews.csv")

    assert model.predict([tmp_path / each for each in paths], answer_all=True) == said["labels"]
    assert model.thresholds == pytest.approx(said["thresholds"])
    assert [(x.label, x.kind) for x in decisions.by_image.values()] == [
        ("bag=1|trouser=0", "suspect"),
        ("bag|boot", "spot_check"),
        ("No Finding", "unfinished_check"),
    ]
    assert decisions.labels[:9].tolist() == [1, UNDECIDED, 4, 1, 3, 4, 0, 2, 4]
