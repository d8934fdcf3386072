"""Files that a release wrote. They must keep opening, so never write them again."""

from support import ROOT

import fedltf
from fedltf_core.data.sample import read_sample


def test_a_version_1_model_scores_what_its_run_reported():
    model, test = fedltf.load_model(ROOT / "tests/stored/v1"), read_sample().test

    labels = model.predict(test.images)

    truths = [model.classes[label] for label in test.labels]
    assert sum(map(str.__eq__, labels, truths)) == 1680  # 84.00% of 2,000.
