"""The manual's generated tables and its links."""

import re

import pytest
from helpers import ROOT

from docs import recipe_tables, result_tables

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("generator", [recipe_tables, result_tables])
def test_generated_tables_are_up_to_date(generator):
    for path, expected in generator.render_pages().items():
        assert path.read_text("utf-8") == expected, f"run `python -m {generator.__name__}`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r'(?:\]\(|src=")([^)#":]*)#?([^)":]*)[)"]', page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"
