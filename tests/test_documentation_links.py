"""Every relative link in the manual leads to an existing file and heading."""

import re

import pytest

from pneumo_keras.paths import PROJECT_DIRECTORY

PAGES = [path for pattern in ("*.md", "docs/*.md", "papers/*/*.md") for path in sorted(PROJECT_DIRECTORY.glob(pattern))]


def list_anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT_DIRECTORY)))
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!<?https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        file_name, _, anchor = link.partition("#")
        target = page.parent / file_name if file_name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []
