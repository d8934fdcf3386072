"""Reaching the sites: who they are, sending orders, and checking replies."""
