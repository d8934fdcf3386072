"""Measurements of accuracy, speed and memory. docs/benchmarks.md has each command."""
