"""Find the labels that are probably wrong, at one site and with nothing but its own data."""
