"""What a run writes down: its folder, checkpoints, scores, summary and messages."""
