"""The pages of a report and of the scoreboard."""

import base64
import io
import json
import re

import nbformat
import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from PIL import Image

from pneumo_keras.evaluation import plots
from pneumo_keras.evaluation.claims import Claim
from pneumo_keras.evaluation.verdicts import VERDICTS
from pneumo_keras.reporting.page import convert_markdown_to_html, render_page
from pneumo_keras.reporting.provenance import format_dataset_name
from pneumo_keras.reporting.render import render_report
from pneumo_keras.reporting.scoreboard import Scoreboard, StudySummary, write_scoreboard_pages
from pneumo_keras.reporting.seed_plot import SeedRow, render_seed_plot

METADATA = {
    "study": "mine",
    "title": "A <b> & {{ title }}",
    "paper": {"citation": "Author <i>(2023)", "url": "https://example.org/a_(b)", "method": "A CNN"},
    "caveat": "",
    "banner": "> Banner.",
    "headline_verdicts": "| Claim | Verdict |\n| --- | --- |\n| Accuracy | not reproduced |",
    "headline": "Why.",
    "conclusion": "Conclusion <b>.",
    "verdict_summary": "Counts.",
    "verdicts": "All verdicts.",
    "command": "pneumo reproduce mine",
    "training_seconds": 0,
    "parameters": {"epochs": 3},
}
HEADLINE_CLAIM = Claim(
    "Accuracy", "rate", "90.5%", "Table 2", "higher", headline=True, metric="accuracy", model="m", split="official"
)
FINDINGS = pd.DataFrame(
    [
        {
            "claim": "Accuracy",
            "ours": 0.8,
            "verdict": "not reproduced",
            "reason": "First. Second.",
            "seeds": 5,
            "seed_values": json.dumps([0.78, 0.8, 0.8, 0.8, 0.82]),
        }
    ]
)


def make_figure_output(color, **metadata):
    buffer = io.BytesIO()
    Image.new("L", (8, 8), color).save(buffer, "png")
    data = {"image/png": base64.b64encode(buffer.getvalue()).decode(), "text/plain": "Curve"}
    return new_output("display_data", data, metadata={"image/png": metadata})


def render_cells(directory, *cells):
    render_report(new_notebook(cells=list(cells)), directory, METADATA)
    return BeautifulSoup((directory / "report.html").read_text(), "html.parser")


def get_texts(element, selector):
    return [match.get_text() for match in element.select(selector)]


def test_report_has_the_sections_of_a_paper_and_one_code_toggle_for_each(tmp_path):
    verdicts = new_output("display_data", {"text/markdown": "All verdicts."}, metadata={"in_report": "Headline row."})
    page = render_cells(
        tmp_path,
        new_markdown_cell("# Question\n\nText.\n\n## Results\n\n```\n## not a heading\n```"),
        new_code_cell("first()"),
        new_code_cell("judge()", outputs=[verdicts]),
        new_markdown_cell("## Exercises", metadata={"tags": ["not-in-reports"]}),
    )
    expected = ["Abstract", "Question", "Results", "How to reproduce", "Appendix: all claims", "Glossary"]
    assert get_texts(page, "h2") == expected
    assert get_texts(page, "#abstract .badge") == ["not reproduced"]
    assert get_texts(page, "details pre") == get_texts(page, "#results details pre") == ["first()\n\njudge()\n"]
    assert page.select_one("main > p > a")["href"] == METADATA["paper"]["url"]
    for text in (page.get_text(), (tmp_path / "README.md").read_text()):
        assert text.count("All verdicts.") == 1
        assert text.index("Headline row.") < text.index("All verdicts.")


def test_report_escapes_text_and_omits_local_paths(tmp_path):
    outputs = [
        new_output("stream", name="stdout", text="\x1b[1m```\n<b>printed\x1b[0m\n"),
        new_output("stream", name="stderr", text="/local/path"),
    ]
    page = render_cells(
        tmp_path,
        new_code_cell("data = '/local/path'", metadata={"tags": ["injected-parameters"]}),
        new_code_cell("print('<b>')", outputs=outputs),
    )
    assert page.title.string == page.h1.string == METADATA["title"]
    assert not page.select("b, i")
    assert "```\n<b>printed\n" in get_texts(page, "pre")
    assert nbformat.read(tmp_path / "report.ipynb", as_version=4).cells[1].source.endswith("\nepochs = 3")
    assert not any("/local/path" in path.read_text() for path in tmp_path.iterdir())


def test_figures_are_numbered_and_the_notebook_links_to_their_files(tmp_path):
    outputs = [
        make_figure_output(0, name="../loss curve", alt="Loss *1*", caption="Lower is\n*better*."),
        make_figure_output(1, name="../Loss curve", alt="Loss"),
        make_figure_output(2),
    ]
    page = render_cells(tmp_path, new_code_cell("plot()", outputs=outputs))
    assert get_texts(page, "figure > figcaption") == [
        "Figure 1. Loss *1*. Lower is better.",
        "Figure 2. Loss.",
        "Figure 3.",
    ]
    assert all(image["src"].startswith("data:image/png") for image in page.select("img"))
    for name in ("README.md", "report.ipynb"):
        paths = re.findall(r"\]\((figures/.*?)\)", (tmp_path / name).read_text())
        assert [np.asarray(Image.open(tmp_path / path)).max() for path in paths] == [0, 1, 2]
    assert "image/png" not in (tmp_path / "report.ipynb").read_text()


@pytest.mark.parametrize(
    ("index", "expected_header", "expected_row"),
    [
        (pd.Index([7, 3]), [], []),
        (pd.Index([7, 3], name="seed"), ["Seed"], ["3"]),
        (pd.Index(["a", "<b>"]), [""], ["<b>"]),
    ],
)
def test_plain_dataframe_has_no_row_numbers_or_nan(tmp_path, index, expected_header, expected_row):
    table = pd.DataFrame({"auc": [0.5, np.nan], "latency_ms": [1, 2]}, index)
    output = new_output("execute_result", {"text/html": table._repr_html_(), "text/plain": repr(table)})
    page = render_cells(tmp_path, new_markdown_cell("## Results"), new_code_cell("table", outputs=[output]))
    assert get_texts(page, "#results thead th") == [*expected_header, "AUC", "Latency (ms)"]
    assert get_texts(page, "#results tbody tr:last-child > *") == [*expected_row, "", "2"]


def test_model_summary_becomes_a_table(tmp_path):
    text = "┏━┳━┓\n┃ Layer ┃ Param # ┃\n┡━╇━┩\n│ a_1 │ 0 │\n├─┼─┤\n│ b │ 1,024 │\n│ (Dense) │ │\n└─┴─┘\n"
    output = new_output("display_data", {"text/html": f"<pre>{text}</pre>", "text/plain": text})
    page = render_cells(tmp_path, new_markdown_cell("## Model"), new_code_cell("model.summary()", outputs=[output]))
    assert get_texts(page, "#model :is(th, td)") == ["Layer", "Param #", "a_1", "0", "b (Dense)", "1,024"]


def test_first_use_of_each_term_links_to_its_definition():
    rows = "".join(f"| {verdict} |\n" for verdict in VERDICTS)
    markdown = f"## AUC\n\nThe AUC on the grouped split, and the AUC again.\n\n| Verdict |\n| --- |\n{rows}"
    page = BeautifulSoup(render_page("Title", convert_markdown_to_html(markdown)), "html.parser")
    assert get_texts(page, "a.term") == ["AUC", "grouped", *VERDICTS]
    definitions = [page.find(id=link["href"][1:]).get_text().lower() for link in page.select("a.term")]
    assert definitions == [f"{name}." for name in ("auc", "grouped split", *VERDICTS)]
    assert len(page.select("#glossary li")) == len(definitions)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7])
def test_figures_wrap_to_a_width_that_is_legible_on_a_phone(count):
    figure, axes = plots.create_axes(count)
    assert len(axes) == count
    assert figure.get_figwidth() <= plots.MAX_FIGURE_WIDTH


@pytest.mark.parametrize(
    ("fingerprint", "description", "expected"),
    [
        (
            "c4407362331ae958edd3d0bd",
            "523 images (a copy)",
            "523 NIH ChestX-ray14 radiographs, mostly of adults (a copy)",
        ),
        ("a70aa84b9416f70385415a6f", "701 images", "701 RSNA Pneumonia Detection Challenge"),
        ("0123456789abcdef01234567", "1,200 images", "1,200 user-supplied images with fingerprint 01234567"),
        ("0123456789abcdef01234567", "5,856 Kermany radiographs", "5,856 Kermany radiographs"),
    ],
)
def test_datasets_are_named_by_fingerprint(fingerprint, description, expected):
    assert format_dataset_name({"fingerprint": fingerprint, "description": description}).startswith(expected)


def test_seed_plot_places_every_seed_on_a_linear_axis():
    svg = BeautifulSoup(render_seed_plot([SeedRow("<b>", 0.9, "90%", [0.8, 0.8, 0.85])]), "html.parser")
    x_by_tick = {text.get_text(): text["x"] for text in svg.select("svg > text")}
    assert [dot["cx"] for dot in svg.select("circle")] == [x_by_tick["80%"], x_by_tick["80%"], x_by_tick["85%"]]
    assert len({(dot["cx"], dot["cy"]) for dot in svg.select("circle")}) == 3
    assert svg.select("line")[-1]["x1"] == x_by_tick["90%"]
    assert not svg.select("b")


def write_index(directory, study, missing_studies=()):
    write_scoreboard_pages(Scoreboard([study], list(missing_studies), ranking=None), directory)
    return BeautifulSoup((directory / "index.html").read_text(), "html.parser")


@pytest.mark.parametrize(
    ("headline", "expected_reason"), [("No seed | reaches it.", "No seed | reaches it."), ("", "First.")]
)
def test_index_opens_with_a_row_for_each_paper(tmp_path, headline, expected_reason):
    paper = METADATA["paper"] | {"short_citation": "Author 2023"}
    page = write_index(
        tmp_path, StudySummary("mine", "Mine", "full", "", paper, [HEADLINE_CLAIM], headline, "", FINDINGS)
    )
    expected = ["Author 2023", "A CNN", "90.5% accuracy", "80.0% mean of 5 seeds", "not reproduced", expected_reason]
    assert get_texts(page, "main > .table td") == expected
    assert len(page.select("figure circle")) == 5
    assert get_texts(page, "header [aria-current]") == ["Overview"]
    assert "](seeds.svg)" in (tmp_path / "README.md").read_text()


def test_index_of_a_demo_run_shows_no_result_and_escapes_titles(tmp_path):
    study = StudySummary("mine", "<b>*Mine*", "demo", "Demo run", claims=[HEADLINE_CLAIM])
    page = write_index(tmp_path, study, ["small-cnn"])
    assert get_texts(page, "td") == ["mine", "<b>*Mine*", "90.5% accuracy", "", "not tested", "Demo run."]
    assert get_texts(page, "h2") == ["The reports", "Not run, or out of date", "Glossary"]
    assert not (tmp_path / "seeds.svg").exists()


def test_cited_dataset_is_not_a_row_of_the_table_of_papers(tmp_path):
    study = StudySummary("audit", "Audit", "full", "", {"citation": "Data"}, [HEADLINE_CLAIM], findings=FINDINGS)
    assert not write_index(tmp_path, study).select("table")
