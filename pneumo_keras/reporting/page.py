"""Static, self-contained HTML pages, which run no script and load nothing from the network."""

import base64
import io
import re
from collections.abc import Mapping, Sequence

from bs4 import BeautifulSoup, Tag
from markdown_it import MarkdownIt
from PIL import Image

from pneumo_keras import __version__
from pneumo_keras.reporting.glossary import format_glossary, link_terms
from pneumo_keras.reporting.html_tables import style_table
from pneumo_keras.reporting.templating import render_template

FIGURE_PIXELS_PER_INCH = 110  # in CSS pixels


def convert_markdown_to_html(markdown: str, allow_html: bool = False) -> str:
    """Convert CommonMark with tables to HTML. Raw HTML in `markdown` is escaped unless `allow_html` is set."""
    return MarkdownIt("commonmark", {"html": allow_html}).enable(["table", "strikethrough"]).render(markdown)


def render_page(
    title: str,
    body: str,
    *,
    figures: Mapping[str, bytes] | None = None,
    file_names: Sequence[str] = (),
    header: str = "",
    layout: str = "article",
) -> str:
    """Return an HTML document with a header, a table of contents, a glossary and a footer.

    Args:
        title: The document's title, as plain text.
        body: HTML that is inserted without escaping. Each `h2` starts a section.
        figures: The image files to embed, by the path with which `body` refers to them.
        file_names: The files beside the page that the footer links to.
        header: The result of `render_header`. By default, the header has no links.
        layout: "article", or "index" for a wider page without a table of contents.
    """
    content = BeautifulSoup(body, "html.parser")
    for table in content.find_all("table"):
        style_table(table, content)
    for image in content.select("p > img"):
        if figures and image["src"] in figures:
            _embed_figure(image, figures[str(image["src"])])
    glossary = convert_markdown_to_html(format_glossary(content.get_text("\n")))
    content.append(BeautifulSoup(glossary, "html.parser"))
    section_titles = _wrap_sections(content)
    link_terms(content)
    return render_template(
        "page.html.j2",
        title=title,
        body=str(content),
        header=header or render_header({}),
        layout=layout,
        section_titles=section_titles,
        file_names=file_names,
        version=__version__,
    )


def render_header(links: Mapping[str, str], current: str = "") -> str:
    """Return the page header on one line. `links` maps labels to URLs, and `current` is the label to mark."""
    return render_template("header.html.j2", links=links, current=current).replace("\n", "")


def _embed_figure(image: Tag, data: bytes) -> None:
    """Turn the paragraph of `image` and the next one, its caption, into a `figure` that contains `data`."""
    figure = image.parent
    assert figure is not None
    figure.name = "figure"
    if caption := figure.find_next_sibling("p"):
        caption.name = "figcaption"
        figure.append(caption)
    if str(image["src"]).endswith(".svg"):
        svg = BeautifulSoup(data, "html.parser").select("svg")[0]
        svg.attrs |= {"role": "img", "aria-label": str(image["alt"])}
        image.replace_with(svg)
        return
    with Image.open(io.BytesIO(data)) as bitmap:
        resolution = bitmap.info.get("dpi", [0])[0] or FIGURE_PIXELS_PER_INCH
        image["width"] = str(round(bitmap.width * FIGURE_PIXELS_PER_INCH / resolution))
        image["src"] = f"data:{bitmap.get_format_mimetype()};base64,{base64.b64encode(data).decode()}"


def _wrap_sections(content: BeautifulSoup) -> dict[str, str]:
    """Wrap each `h2` and the elements after it in a `section`, and return the section titles by id."""
    titles: dict[str, str] = {}
    section = None
    for element in list(content.children):
        if isinstance(element, Tag) and element.name == "h2":
            # These are GitHub's anchors, so that a link within a page also works in its README.md.
            section_id = re.sub(r"[^\w -]", "", element.get_text().lower()).replace(" ", "-")
            while section_id in titles:
                section_id += "-1"
            titles[section_id] = element.get_text()
            section = element.wrap(content.new_tag("section", id=section_id))
        elif section is not None:
            section.append(element)
    return titles
