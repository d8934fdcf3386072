"""Where images come from, how they are shared among sites, and how labels are corrupted."""
