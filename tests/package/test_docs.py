"""The manual's examples run, and its links lead somewhere. docs/contributing.md explains the fences."""

import re
import sys

import pytest
import torch
from support import PROJECT, m3

PAGES = sorted([*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")])
BLOCK = re.compile(r"^```(?P<language>\w*) ?(?P<kind>.*)\n(?P<code>(?s:.*?))^```$", re.M)


def examples(page, kinds):
    """Each block's code, moved down to its own line of the page so that a traceback points there."""
    text = page.read_text().replace("{{ repo_id }}", "org/mamba3").replace("{{version}}", "1")
    blocks = [block for block in BLOCK.finditer(text) if block["language"] == "python"]
    assert {block["kind"] for block in blocks} <= {"", "gpu", "sketch"}, f"{page} has an unknown kind of block"
    chosen = [block for block in blocks if block["kind"] in kinds]
    return ["\n" * text.count("\n", 0, block.start("code")) + block["code"] for block in chosen]


def runs():
    for page in PAGES:
        if examples(page, [""]):
            yield pytest.param(page, [""], id=page.name)
        if examples(page, ["gpu"]) or any("cuda" in code for code in examples(page, [""])):
            yield pytest.param(page, ["", "gpu"], id=f"{page.name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "kinds"), list(runs()))
def test_examples_run(page, kinds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "mamba3", m3)  # as if pip had installed it
    namespace = {"m3": m3, "torch": torch, "__name__": "__main__"}
    for code in examples(page, kinds):
        exec(compile(code, page, "exec"), namespace)


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", [page for page in PAGES if page.parent != PROJECT], ids=lambda page: page.name)
def test_the_readme_lists_every_page(page):
    assert f"](docs/{page.name})" in (PROJECT / "README.md").read_text()
