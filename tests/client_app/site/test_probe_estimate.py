"""What a site keeps of the probe."""

import pytest
import torch

from client_app.site.folder import SiteFolder
from client_app.site.probe_estimate import ProbeEstimate


@pytest.mark.parametrize("balanced", [False, True])
def test_an_estimate_comes_back_with_the_shared_models_logits(tmp_path, balanced):
    folder, probs = SiteFolder(tmp_path), torch.tensor([[0.8, 0.2]])
    ProbeEstimate.of(
        probs.log(),
        torch.tensor([0]),
        torch.eye(2),
        rare=torch.tensor([False, False]),
        prior_shift=torch.tensor([0.5, -2.0]),
        scores_labels=True,
        balanced=balanced,
    ).save(folder)

    estimate = ProbeEstimate.load(folder)

    assert (estimate.balanced, estimate.scores_labels) == (balanced, True)
    assert estimate.shared_logits.exp()[0].tolist() == pytest.approx([0.8, 0.2])
