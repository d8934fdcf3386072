"""The losses of stage 1, which need no label."""
