from fedltf.cli import app

app(prog_name="fedltf")
