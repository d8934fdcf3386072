"""Files that a release wrote. They must keep opening, so never write them again."""

import pytest

import fedltf
from fedltf_core.data.public.sample import read_sample
from tests.support.runs import ROOT


# 84.00% and 87.45% of 2,000.
@pytest.mark.parametrize(("folder", "right"), [("v1", 1680), ("v1/wavelets", 1749)])
def test_a_version_1_model_scores_what_its_run_reported(folder, right):
    model, test = fedltf.load_model(ROOT / "tests/stored" / folder), read_sample().test

    labels = model.predict(test.images)

    truths = [model.classes[label] for label in test.labels]
    assert sum(map(str.__eq__, labels, truths)) == right
