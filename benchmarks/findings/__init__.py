"""Several findings in one image, and ordered grades."""
