"""Set up and keep running a federation of separate machines."""
