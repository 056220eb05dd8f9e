"""Display a figure with a numbered caption in a notebook."""

import base64
import html

# The key of the output metadata whose Markdown a report shows in place of the output. An empty value omits the output.
REPLACEMENT_KEY = "in_report"

_numbers_by_name: dict[str, int] = {}  # a figure keeps its number if its cell runs again


def format_caption(number: int, title: str, caption: str) -> str:
    """Return one Markdown paragraph, such as "**Figure 2. Learning curves.** Each line is one seed."."""
    label = f"Figure {number}. {title}".strip()
    if not label.endswith((".", "?", "!")):
        label += "."
    return " ".join([f"**{label}**", *caption.split()])


def display_figure(png: bytes, width: int, name: str, title: str, caption: str) -> None:
    """Display a PNG file that is `width` CSS pixels wide and, if it has a `title`, its caption."""
    from IPython.display import Markdown, display  # `pneumo evaluate` draws figures without IPython

    data = {"image/png": base64.b64encode(png).decode(), "text/plain": title or "Figure"}
    display(data, raw=True, metadata={"image/png": {"name": name, "alt": title, "caption": caption, "width": width}})
    if title:
        number = _numbers_by_name.setdefault(name, len(_numbers_by_name) + 1)
        # A report numbers the figures itself, because it omits some cells.
        markdown = format_caption(number, html.escape(title, quote=False), caption)
        display(Markdown(markdown), metadata={REPLACEMENT_KEY: ""})
