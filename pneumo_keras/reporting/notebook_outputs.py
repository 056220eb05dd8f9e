"""Convert the outputs of a notebook's cells to Markdown."""

import base64
import re

import pandas as pd
from nbformat import NotebookNode

from pneumo_keras.evaluation.captions import REPLACEMENT_KEY, format_caption
from pneumo_keras.reporting.html_tables import simplify_dataframe_html
from pneumo_keras.reporting.tables import escape_markdown, format_markdown_table

IMAGE_SUFFIXES = {"image/png": "png", "image/jpeg": "jpg", "image/svg+xml": "svg"}
ANSI_ESCAPE_PATTERN = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def convert_outputs(outputs: list[NotebookNode], figures: dict[str, bytes]) -> list[str]:
    """Return a Markdown block for each visible output of one cell, and add their images to `figures` by path.

    Each image in `outputs` is replaced with a link to its file, so that the notebook does not store it again.
    """
    blocks = []
    printed_text = ""
    for output in outputs:
        data = output.get("data", {})
        if mime_type := next((name for name in IMAGE_SUFFIXES if name in data), None):
            output.data = {"text/markdown": _extract_figure(output, mime_type, figures)}
            output.metadata = {}
        block = _convert_rich_output(output)
        if block is None:
            printed_text += _get_plain_text(output)
        else:
            blocks += [_format_printed_text(printed_text), block]
            printed_text = ""
    return [block for block in [*blocks, _format_printed_text(printed_text)] if block]


def _convert_rich_output(output: NotebookNode) -> str | None:
    """Return the Markdown for `output`, or None if it is plain text."""
    data = output.get("data", {})
    if "text/markdown" in data:
        return output.metadata.get(REPLACEMENT_KEY, data["text/markdown"])
    html = data.get("text/html", "")
    if 'class="dataframe"' in html:
        return simplify_dataframe_html(html)
    if html and not html.startswith("<pre"):  # the rich library, and so Keras, also sends its text as a `pre`
        return re.sub(r"\n\s*", " ", html).strip()
    text = _get_plain_text(output)
    if re.fullmatch(r"┏.*\n┃.*\n[\s\S]*┘\s*", text):
        return _convert_model_summary(text)
    return None


def _get_plain_text(output: NotebookNode) -> str:
    text = output.get("text") or output.get("data", {}).get("text/plain", "").rstrip("\n") + "\n"
    return ANSI_ESCAPE_PATTERN.sub("", text)


def _format_printed_text(text: str) -> str:
    if not text.strip():
        return ""
    fence = "```"
    while fence in text:
        fence += "`"
    return f"{fence}\n{text.rstrip()}\n{fence}"


def _convert_model_summary(text: str) -> str:
    """Convert the box-drawing table of Keras's `model.summary()`, which cannot wrap, to a Markdown table."""
    rows = []
    for row_text in re.split(r"^[┏┡├└].*$", text, flags=re.MULTILINE):
        lines = [re.split("[┃│]", line)[1:-1] for line in row_text.strip().splitlines()]
        if lines:
            rows.append([" ".join(cell_lines) for cell_lines in zip(*lines, strict=False)])
    return format_markdown_table(pd.DataFrame(rows[1:], columns=rows[0]))


def _extract_figure(output: NotebookNode, mime_type: str, figures: dict[str, bytes]) -> str:
    """Add the image of `output` to `figures` under a unique path, and return its Markdown with a numbered caption."""
    metadata = output.metadata.get(mime_type, {})
    number = len(figures) + 1
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", metadata.get("name") or "figure")
    suffix = IMAGE_SUFFIXES[mime_type]
    while f"figures/{stem}.{suffix}".casefold() in map(str.casefold, figures):  # a file system may ignore letter case
        stem += f"-{number}"
    path = f"figures/{stem}.{suffix}"
    encoded_image = output.data[mime_type]
    figures[path] = encoded_image.encode() if suffix == "svg" else base64.b64decode(encoded_image)
    return format_figure(path, number, metadata.get("alt", ""), metadata.get("caption", ""))


def format_figure(path: str, number: int, title: str, caption: str) -> str:
    """Return Markdown for an image and its caption. `title` is plain text, and `caption` is Markdown."""
    title = escape_markdown(title)
    return f"![{title or f'Figure {number}'}]({path})\n\n{format_caption(number, title, caption)}"
