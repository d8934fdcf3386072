"""The public data sets: where their files are, and how each is read."""
