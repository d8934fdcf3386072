"""Scoring the global model, on the test set and on the labels that the sites hold out."""
