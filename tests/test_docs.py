"""The manual's links lead somewhere, and its Python example runs."""

import re
import sys
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support.runs import ROOT, command
from tests.support.user_data import make_classes

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def anchors_of(page):
    """Name the headings as GitHub does, which numbers those that repeat."""
    tokens, seen, anchors = tokens_of(page), Counter(), set()
    for place, token in enumerate(tokens):
        if token.type == "heading_open":
            text = "".join(child.content for child in tokens[place + 1].children)
            anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            anchors.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
            seen[anchor] += 1
    return anchors


def broken_links(page):
    inline = (child for token in tokens_of(page) for child in token.children or ())
    links = (token.attrGet("href") or token.attrGet("src") for token in inline)
    broken = []
    for link in filter(None, links):
        scheme, _, path, _, anchor = urlsplit(link)
        if scheme:
            continue
        target = page.parent / unquote(path) if path else page
        names_heading = anchor and target.suffix == ".md"
        if not target.exists() or (names_heading and unquote(anchor) not in anchors_of(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# A run's `config.yaml`\n\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Keys\n\n# Keys\n\n"
        "[a](other.md#a-runs-configyaml) [b](#keys-1) [c](https://example.org) `[d](code.md)`\n"
        "[e](gone.md) ![f](gone.png) [g](other.md#comment) [h](#keys-2)\n"
    )

    assert broken_links(page) == ["gone.md", "gone.png", "other.md#comment", "#keys-2"]


@pytest.mark.slow
def test_the_example_of_the_python_functions_runs(tmp_path):
    page = (ROOT / "docs" / "interface.md").read_text("utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    make_classes(tmp_path / "photos")
    make_classes(tmp_path / "new-photos", count=1, start=50, kinds=["trouser"])

    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    ended = command(sys.executable, "-c", example, cwd=tmp_path, **offline)

    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.endswith("['trouser']\n")
    assert all(f"fedltf.{name}(" in example for name in ("run", "train", "resume", "load_model"))
