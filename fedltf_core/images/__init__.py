"""Finding, decoding and augmenting images. A new image format starts in formats.py."""
