"""A user's own methods: their YAML files, and the code that those name."""
