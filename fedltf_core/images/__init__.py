"""Finding, decoding and augmenting images."""
