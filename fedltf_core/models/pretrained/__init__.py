"""Backbones that timm or transformers define, with weights trained elsewhere."""
