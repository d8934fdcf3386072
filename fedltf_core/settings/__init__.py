"""From overrides to checked settings: parse, compose, apply defaults, validate.

Start at `resolve`, which calls the four steps in turn. `schema` and `phases` declare the keys.
Nothing here imports PyTorch, so that a typo is refused at once.
"""
