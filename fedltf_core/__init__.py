"""What the server and the sites share. Internal: the public interface is the `fedltf` package."""

import os

# An idle OpenMP thread spins for milliseconds, so beside one busy process a run all but stalls.
# OpenMP reads this once, as PyTorch is imported. Every process that we start inherits it.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

__version__ = "0.1.0"
