"""`python -m fedltf` is the `fedltf` command."""

from fedltf.cli import app

app(prog_name="fedltf")
