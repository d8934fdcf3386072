"""Flower's own check of an app that is to be published."""

from flwr.cli.app_cmd.publish import _validate_files
from flwr.cli.utils import filter_paths_for_publish

from tests.support.runs import ROOT


def test_the_app_is_within_flowers_limits():
    tops = [each for each in ROOT.iterdir() if each.name not in (".git", ".venv", "runs")]
    files = [file for top in tops for file in (top, *top.rglob("*")) if file.is_file()]

    published = filter_paths_for_publish({x.relative_to(ROOT).as_posix(): x for x in files})

    assert "fedltf_core/data/public/sample_parts/0.json" in published
    _validate_files(list(published.values()))
