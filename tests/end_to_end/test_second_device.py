"""No tensor stays on the wrong device, in runs with reviews that are stopped and resumed."""

import subprocess
import sys

import pytest
from torch.utils import backend_registration

from tests.support.runs import ROOT

METHODS = ("fedltf", "fedltf_plus", "fedprox", "coteaching", "fedtwinknn")


@pytest.mark.slow
@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="This PyTorch cannot make a device up.",
)
def test_whole_runs_keep_to_cudas_rules(tmp_path):
    command = [sys.executable, "-m", "tests.support.on_second_device", tmp_path, *METHODS]

    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert ended.stdout.split() == [*METHODS, "own", "findings"], ended.stderr[-4000:]
