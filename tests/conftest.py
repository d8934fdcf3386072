import signal

import pytest
import torch
from hypothesis import settings

import fedltf
from fedltf.processes import NO_TELEMETRY
from tests.support.runs import FEW, TINY

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# A shell's background job ignores SIGINT, and so would the runs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The same for SIGHUP under nohup. A handler, unlike SIG_IGN, is not passed on to other programs.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test reads the user's cache, reaches the network, or needs a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in NO_TELEMETRY.items():
            patch.setenv(name, value)
        patch.setenv("FEDLTF_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")  # Runs repeat bit for bit only at one thread count.
        torch.set_num_threads(1)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture
def train(tmp_path):
    """Run a tiny FedLTF in this process, each time into a new folder."""
    folders = (tmp_path / f"run-{number}" for number in range(100))
    return lambda *overrides: fedltf.run(*TINY, f"output_dir={next(folders)}", *overrides)


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """One completed run, for tests that only read it."""
    return fedltf.run(*FEW, f"output_dir={tmp_path_factory.mktemp('finished')}")
