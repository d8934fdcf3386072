"""Fitting: the local training loop, its optimisers, and closed-form ridge regression."""
