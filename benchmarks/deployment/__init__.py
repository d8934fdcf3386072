"""Real SuperLinks and SuperNodes, and what happens when they fail."""
