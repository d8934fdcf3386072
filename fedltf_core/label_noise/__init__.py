"""Estimating label noise: transition matrices, sample selection, and suspect scores."""
