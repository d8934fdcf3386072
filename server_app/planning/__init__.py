"""From settings to a plan: all that is decided, or refused, before the first round."""
