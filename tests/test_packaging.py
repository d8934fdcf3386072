import io
import re
import shutil
import sys
import sysconfig
import tomllib
import zipfile

import pytest
from flwr.cli.build import build_fab_from_disk
from hatchling.builders.wheel import WheelBuilder

import fedltf
from fedltf.runtimes.submission import BUNDLED
from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.settings.catalogue import CONF_DIR
from tests.support.runs import (
    EIGHT_PX,
    ROOT,
    TINY,
    command,
    documented_methods,
    metrics_of,
    same_weights,
    weights_of,
)

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_flowers_bundle_holds_the_whole_app_and_nothing_else(tmp_path):
    # Flower would walk the whole virtual environment, only to leave it out.
    clone = shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*", "runs"))
    bundled = set(zipfile.ZipFile(io.BytesIO(build_fab_from_disk(clone))).namelist())

    files = (file for package in BUNDLED for file in (ROOT / package).rglob("*") if file.is_file())
    ours = {file.relative_to(ROOT).as_posix() for file in files if "__pycache__" not in file.parts}
    assert bundled - {"pyproject.toml", ".info/CONTENT", "LICENSE"} == ours


def test_flwr_run_is_told_to_install_no_dependency():
    project = PYPROJECT["project"]
    extras = [each for extra in project["optional-dependencies"].values() for each in extra]
    names = {re.match(r"[\w-]+", each)[0] for each in project["dependencies"] + extras}
    assert set(PYPROJECT["tool"]["uv"]["exclude-dependencies"]) == names


def test_there_is_one_version():
    assert fedltf.__version__ == PYPROJECT["project"]["version"]


@pytest.mark.slow
def test_the_installed_wheel_runs_a_users_method_outside_the_checkout(tmp_path):
    def succeeds(*arguments, cwd=tmp_path):
        result = command(*arguments, cwd=cwd, PYTHONPATH="")
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    succeeds(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    succeeds(sys.executable, "-m", "venv", "--without-pip", "venv")
    python = tmp_path / "venv/bin/python"
    wheel = next(tmp_path.glob("*.whl"))
    succeeds(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel
    )
    # Lends the dependencies, but not the editable install: a .pth file does not chain.
    packages = next((tmp_path / "venv/lib").glob("*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "conf.py").write_text("raise SystemExit('the user has a conf.py')")

    job = (*TINY, EIGHT_PX, documented_methods(tmp_path), "method=gce", "train.options.q=0.5")
    script = (
        f"import fedltf; print(fedltf.__file__); fedltf.run(*{job}, 'output_dir=api', quiet=True)"
    )
    assert succeeds(python, "-c", script).strip() == str(packages / "fedltf/__init__.py")
    succeeds(tmp_path / "venv/bin/fedltf", "run", *job, "output_dir=cli")
    assert "experiment=table1" in succeeds(tmp_path / "venv/bin/fedltf", "list")
    assert (packages / "fedltf/compare/published.csv").is_file()
    assert same_weights(weights_of(tmp_path / "cli"), weights_of(tmp_path / "api"))
    assert 0 < metrics_of(tmp_path / "cli")[-1]["belief"] < 1

    assert not (packages / "conf").exists()
    stage = (
        "import sys; from pathlib import Path; from fedltf.runtimes.submission import stage_app\n"
        "from fedltf_core.settings.resolve import resolve_settings\n"
        "stage_app(Path(sys.argv[1]), resolve_settings(sys.argv[2:], base_dir=Path.cwd()), {})"
    )
    succeeds(python, "-c", stage, "plain")
    succeeds(python, "-c", stage, "plugin", *job)
    bundled = tmp_path / "plugin/conf/method/user.gce.code.py"
    assert bundled.is_file()
    assert not (tmp_path / "plugin/fedltf_core/conf").exists()
    shutil.copy(bundled, packages / "fedltf_core/conf/method/gce.py")
    roots = (ROOT, packages, tmp_path / "plain", tmp_path / "plugin")
    assert len({code_fingerprint(root) for root in roots}) == 1


def test_an_editable_install_is_only_a_path_to_the_checkout(tmp_path):
    wheel = next(WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["editable"]))
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if ".dist-info/" not in name)
        assert (name, archive.read(name).decode()) == ("_fedltf.pth", str(ROOT))
    assert CONF_DIR == ROOT / "conf"
