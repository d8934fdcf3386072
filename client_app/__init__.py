"""What runs at a site. Internal: the public interface is the `fedltf` package."""

import fedltf_core  # noqa: F401  # It sets OpenMP up, which must come before PyTorch.
