"""Render an executed notebook as `report.html`, `README.md`, `figures/` and `report.ipynb`, without local paths."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nbformat
from markdown_it import MarkdownIt
from nbformat import NotebookNode
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from pneumo_keras.evaluation.captions import REPLACEMENT_KEY
from pneumo_keras.reporting.glossary import format_glossary
from pneumo_keras.reporting.notebook_outputs import convert_outputs
from pneumo_keras.reporting.page import convert_markdown_to_html, render_page
from pneumo_keras.reporting.templating import render_template


@dataclass
class Section:
    """The content from one `##` heading of a notebook to the next."""

    blocks: list[str] = field(default_factory=list)  # Markdown
    code_cells: list[str] = field(default_factory=list)

    @property
    def markdown(self) -> str:
        """The prose and the outputs."""
        return "\n\n".join(self.blocks)

    def to_html(self) -> str:
        """Return the prose and the outputs, followed by one toggle for all the code."""
        # Each block is converted separately, so that the markup of one output cannot extend into the next.
        html = "".join(convert_markdown_to_html(block, allow_html=True) for block in self.blocks)
        if not self.code_cells:
            return html
        code = highlight("\n\n".join(self.code_cells), PythonLexer(), HtmlFormatter(nowrap=True))
        return html + render_template("code.html.j2", code=code)


def render_report(notebook: NotebookNode, directory: Path, metadata: Mapping[str, Any]) -> None:
    """Write the pages of the report in `directory`, whose provenance is `metadata`. `notebook` is modified."""
    _prepare_notebook(notebook, metadata["parameters"])
    notebook = nbformat.from_dict(notebook)
    figures: dict[str, bytes] = {}
    sections = _split_sections(notebook, figures)
    opening = render_template("report_opening.md.j2", metadata=metadata).strip()
    closing = render_template("report_closing.md.j2", metadata=metadata).strip()
    file_names = ["report.ipynb", *sorted(path.name for path in directory.glob("*.csv")), "provenance.json"]

    body = "".join(
        [convert_markdown_to_html(opening), *map(Section.to_html, sections), convert_markdown_to_html(closing)]
    )
    page = render_page(metadata["title"], body, figures=figures, file_names=file_names)
    (directory / "report.html").write_text(page, encoding="utf-8")

    markdown = "\n\n".join([opening, *(section.markdown for section in sections if section.blocks), closing])
    file_links = ", ".join(f"[{name}]({name})" for name in ["report.html", *file_names])
    readme = f"{markdown}\n\n{format_glossary(markdown)}\n## Files\n\n{file_links}\n"
    (directory / "README.md").write_text(readme, encoding="utf-8")
    for path, image in figures.items():
        (directory / path).parent.mkdir(exist_ok=True)
        (directory / path).write_bytes(image)

    notebook.cells.insert(0, nbformat.v4.new_markdown_cell(opening, id="opening"))
    nbformat.write(nbformat.from_dict(notebook), directory / "report.ipynb")


def strip_execution_metadata(notebook: NotebookNode) -> None:
    """Remove the metadata that varies between executions, and the stderr output, which can contain local paths."""
    notebook.metadata = {key: notebook.metadata[key] for key in ("jupytext", "kernelspec") if key in notebook.metadata}
    for index, cell in enumerate(notebook.cells):
        cell.id = f"cell-{index}"
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]


def _prepare_notebook(notebook: NotebookNode, parameters: Mapping[str, Any]) -> None:
    """Remove the cells, outputs and local paths that do not belong in a report."""
    # These cells describe the reference results, which need not hold for a user's run.
    notebook.cells = [cell for cell in notebook.cells if "not-in-reports" not in cell.metadata.get("tags", ())]
    strip_execution_metadata(notebook)
    notebook.metadata.pop("jupytext", None)
    for cell in notebook.cells:
        if "injected-parameters" in cell.metadata.get("tags", ()):
            assignments = [f"{name} = {value!r}" for name, value in parameters.items()]
            cell.source = "\n".join(["# The parameters of this run, except for local paths", *assignments])
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("metadata", {}).get(REPLACEMENT_KEY) != ""]
        elif cell.cell_type == "markdown":
            cell.source = re.sub(r"\A# ", "## ", cell.source)  # the study's title is the top heading


def _split_sections(notebook: NotebookNode, figures: dict[str, bytes]) -> list[Section]:
    """Return the sections of `notebook`, and move its images to `figures`."""
    sections = [Section()]
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            continuation, *new_sections = _split_at_headings(cell.source)
            if continuation:
                sections[-1].blocks.append(continuation)
            sections += [Section([text]) for text in new_sections]
        elif cell.cell_type == "code":
            sections[-1].code_cells.append(cell.source)
            sections[-1].blocks += convert_outputs(cell.outputs, figures)
    return sections


def _split_at_headings(markdown: str) -> list[str]:
    """Return the text before the first `##` heading, which may be empty, and the text from each such heading."""
    lines = markdown.split("\n")
    tokens = MarkdownIt().parse(markdown)
    starts = [token.map[0] for token in tokens if token.tag == "h2" and token.map]
    return ["\n".join(lines[start:end]).strip() for start, end in zip([0, *starts], [*starts, None], strict=True)]
