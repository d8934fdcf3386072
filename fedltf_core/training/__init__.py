"""Fitting: the local training loop, and its optimisers."""
