"""Reviews at deployed sites."""

from dataclasses import replace

import pytest

import fedltf
from fedltf_core.storage.reviews import Review, append_reviews
from tests.support.nodes import simulated
from tests.support.runs import same_weights, summary_of, weights_of

pytestmark = pytest.mark.slow


def review_at(nodes, number, *reviews):
    file = nodes.root / f"{nodes.configs[number]['site']}-reviews.csv"
    nodes.configs[number]["reviews"] = str(file)
    append_reviews(file, reviews)


def test_sites_apply_their_own_reviews_and_send_only_counts_of_enough_images(nodes, tmp_path):
    pooled = tmp_path / "pooled.csv"
    for number, name, checked in ((10, "north", 4), (11, "south", 3), (12, "west", 2)):
        reviews = [
            Review(f"bag/scan{8 * (number - 10) + n}.png", "boot" if n else "bag", "", "spot_check")
            for n in range(checked)
        ]
        reviews += [Review(f"boot/scan{8 * (number - 10) + 1}.png", "trouser")]
        review_at(nodes, number, *reviews)
        append_reviews(pooled, [replace(each, path=f"{name}/{each.path}") for each in reviews])
    review_at(nodes, 10, Review("bag/scan-gone.png", "bag"))
    nodes.configs[12]["min-images"] = 3

    run = "method=fedavg", "data.look_alikes=false"  # A site counts by its groups.

    folder = nodes.train(*run)

    expected = simulated(nodes, *run, f"data.reviews={pooled}")
    assert same_weights(weights_of(folder), weights_of(expected.folder))
    summary, found = summary_of(folder), summary_of(folder)["spot_check"]
    assert [(s["reviewed"], s["spot_checked"]) for s in summary["sites"]] == [
        (5, 4),
        (4, 3),
        (3, 0),
    ]
    assert (found["sites"], found["images"]) == (["north", "south"], 7)
    north, south, _ = (site["images"] for site in summary["sites"])
    assert found["noise_rate"] == round((north * 3 / 4 + south * 2 / 3) / (north + south), 4)
    assert "west: its spot check is left out" in " ".join(summary["warnings"])
    assert "scan-gone" in next(tmp_path.glob("north/runs/*/problems.csv")).read_text()
    for file in (*folder.glob("*.*"), *tmp_path.glob("*/sent.jsonl")):
        assert b"bag/scan" not in file.read_bytes()
    with pytest.raises(fedltf.SettingsError, match="never leave a deployed site"):
        nodes.train(f"data.reviews={pooled}")


@pytest.mark.parametrize("began_with", [[], [Review("bag/scan0.png", "boot")]])
def test_reviews_made_during_a_run_reach_neither_it_nor_its_resume(nodes, began_with):
    review_at(nodes, 10, *began_with)
    expected, north = nodes.train("method=fedavg", "output_dir=whole"), nodes.configs[10]
    nodes.before = lambda site, group: (
        (site, group) == ("west", "train-1") and nodes.configs.pop(10)
    )
    with pytest.raises(fedltf.RunError, match="north: it is not connected"):
        nodes.train("method=fedavg", "federation.join_timeout=0.1")
    nodes.configs[10] = north
    review_at(nodes, 10, Review("bag/scan1.png", "boot"), Review("bag/scan2.png", "", "exclude"))

    assert same_weights(weights_of(nodes.resume()), weights_of(expected))


@pytest.mark.parametrize(("changed", "is_given"), [(2, False), (3, True)])
def test_the_agreement_before_reviews_is_left_out_if_a_site_withholds_its_changes(
    nodes, changed, is_given
):
    nodes.configs[10]["min-images"] = 3
    review_at(nodes, 10, *(Review(f"bag/scan{n}.png", "boot") for n in range(changed)))
    review_at(nodes, 11, Review("bag/scan8.png", "bag"))
    probe = "method=fedltf_plus", "finetune.rounds=0", "federation.min_images=1"

    summary = summary_of(nodes.train(*probe, "data.image_size=8", "data.look_alikes=false"))

    assert summary["reviewed"]
    assert (summary["agreement_before_reviews"] is not None) == is_given
