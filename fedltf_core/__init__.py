"""What the server and the sites share. Internal: the public interface is the `fedltf` package."""

import os

# An idle OpenMP thread spins for milliseconds, so beside one busy process a run all but stalls.
# A lower count than ours helps there, but slows a run on a quiet machine by up to 30%.
# OpenMP reads this once, as PyTorch is imported. Every process that we start inherits it.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

__version__ = "0.1.0"
