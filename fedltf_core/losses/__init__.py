"""One loss per file. Each returns a value per image, so that callers can weight images."""
