"""The pages in headless Chromium, which must be on PATH or named by PNEUMO_TEST_BROWSER."""

import os
import shutil
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pytest
from playwright.sync_api import sync_playwright

from pneumo_keras import compare, evaluate
from pneumo_keras.paths import REFERENCE_REPORTS_DIRECTORY
from pneumo_keras.reporting.tables import read_csv
from pneumo_keras.studies import list_studies

pytestmark = pytest.mark.slow

BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome")
BROWSER_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]
PHONE = {"width": 390, "height": 844}
LAPTOP = {"width": 1280, "height": 720}
PAPERS = {name: study for name, study in list_studies().items() if "method" in study.paper}
PAGE_NAMES = ["index", *list_studies(), "evaluate", "compare"]

# Returns the elements that extend past the viewport, or whose content is clipped or scrolls sideways.
FIND_OVERFLOW_SCRIPT = """() => {
    document.querySelectorAll("details").forEach(details => details.open = true);
    const isCut = element => {
        const box = element.getBoundingClientRect();
        const canClip = getComputedStyle(element).overflowX != "visible";
        const isClipped = canClip && element.scrollWidth > element.clientWidth + 1;
        return box.left < 0 || box.right > document.documentElement.clientWidth + 1 || isClipped;
    };
    const elements = [...document.querySelectorAll("body *")].filter(isCut);
    if (document.documentElement.scrollWidth > document.documentElement.clientWidth) elements.push(document.body);
    return elements.map(element => element.outerHTML.slice(0, 120));
}"""


@pytest.fixture(scope="module")
def browser():
    executable_paths = [os.environ.get("PNEUMO_TEST_BROWSER"), *map(shutil.which, BROWSER_NAMES)]
    executable_path = next(filter(None, executable_paths), None)
    assert executable_path, "Install Chromium, or set PNEUMO_TEST_BROWSER to the path of Chromium or Chrome."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=BROWSER_ARGUMENTS)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport=PHONE, offline=True) as context:
        yield context.new_page()


@pytest.fixture(scope="module")
def page_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    evaluate("demo", Path(__file__).parent / "fixtures/0.5.1/bundle", directory / "evaluate")
    predictions = read_csv(REFERENCE_REPORTS_DIRECTORY / "efficientnet/predictions.csv")
    test_rows = predictions.query("subset == 'test' and split == 'official' and seed == 0")
    test_rows.drop_duplicates("image").assign(model="a_long_model_name" * 4).to_csv(directory / "mine.csv")
    compare(directory / "mine.csv", out=directory / "compare")
    paths = {name: REFERENCE_REPORTS_DIRECTORY / name / "report.html" for name in list_studies()}
    paths |= {name: directory / name / "report.html" for name in ("evaluate", "compare")}
    return paths | {"index": REFERENCE_REPORTS_DIRECTORY / "index.html"}


def assert_on_first_screen(locator, viewport):
    box = locator.bounding_box()
    assert 0 < box["y"] + box["height"] <= viewport["height"], locator.inner_text()


@pytest.mark.parametrize("name", PAGE_NAMES)
def test_page_is_self_contained_and_its_links_resolve(page, page_paths, name):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(page_paths[name].as_uri())
    assert [url for url in requested_urls if not url.startswith("data:")] == [page.url]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0 && image.alt)")

    element_ids = page.evaluate("[...document.querySelectorAll('[id]')].map(element => element.id)")
    assert len(element_ids) == len(set(element_ids))
    urls = [urlsplit(url) for url in page.evaluate("[...document.links].map(link => link.href)")]
    assert any(url.fragment.startswith("term-") for url in urls)
    for url in urls:
        if url.scheme == "file":
            assert Path(url2pathname(url.path)).is_file()
            assert url.fragment in ("", *element_ids)


@pytest.mark.parametrize("name", PAGE_NAMES)
def test_nothing_is_cut_on_a_phone_or_a_laptop(page, page_paths, name):
    page.goto(page_paths[name].as_uri())
    assert page.evaluate(FIND_OVERFLOW_SCRIPT) == []
    page.set_viewport_size(LAPTOP)
    assert page.evaluate(FIND_OVERFLOW_SCRIPT) == []


def test_overflow_check_detects_a_printed_line_that_does_not_wrap(page):
    page.set_content(f"<pre style='overflow-x: auto'>{'x' * 200}</pre>")
    assert len(page.evaluate(FIND_OVERFLOW_SCRIPT)) == 1


@pytest.mark.parametrize("viewport", [PHONE, LAPTOP], ids=["phone", "laptop"])
def test_first_screens_show_each_papers_claim_and_verdict(page, viewport):
    page.set_viewport_size(viewport)
    for name, study in PAPERS.items():
        [claim] = [claim for claim in study.claims if claim.headline and claim.kind != "goal"]
        verdict = read_csv(REFERENCE_REPORTS_DIRECTORY / name / "findings.csv").set_index("claim").verdict[claim.name]
        row_selectors = {
            "index.html": f"tr:has(a[href='{name}/report.html'])",
            f"{name}/report.html": "#abstract tbody tr",
        }
        for path, row_selector in row_selectors.items():
            page.goto((REFERENCE_REPORTS_DIRECTORY / path).as_uri())
            row = page.locator(row_selector)
            assert row.locator(".badge").inner_text() == verdict
            assert_on_first_screen(row.locator(".badge"), viewport)
            assert_on_first_screen(row.get_by_text(claim.printed).first, viewport)
        assert page.locator("header [aria-current=page]").inner_text() == name
