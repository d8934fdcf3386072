"""What a run writes down: its folder, checkpoints, summary and messages."""
