"""From overrides to checked settings. Hydra is used here and nowhere else."""
