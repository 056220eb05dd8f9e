"""Prepare HTML tables for a page: pandas' own markup, verdict badges, and the layout on a narrow screen."""

import re

from bs4 import BeautifulSoup, Tag

from pneumo_keras.evaluation.verdicts import VERDICTS
from pneumo_keras.reporting.tables import format_column_name

MAX_NARROW_TABLE_CHARACTERS = 52  # the width of a phone's screen
MAX_NARROW_TABLE_LINES = 3  # per cell
MAX_SHORT_CELL_CHARACTERS = 32
BADGE_PADDING_CHARACTERS = 4
MAX_EXPANDED_ROWS = 24
ESTIMATE_PATTERN = re.compile(r"(?P<value>[-+\d.%]+(?: points)? )(?P<interval>\([-+\d].*)")
MISSING_VALUE_TEXTS = ("NaN", "nan", "None", "<NA>", "NaT")


def simplify_dataframe_html(html: str) -> str:
    """Return a DataFrame's table on one line, with readable column names and without row numbers or NaN."""
    table = BeautifulSoup(html, "html.parser").select("table")[0]
    table.attrs = {}
    header_rows = [row.select("th") for row in table.select("thead tr")]
    if len(header_rows) == 2 and not header_rows[1][-1].get_text():  # the second row has only the index's names
        for cell, index_cell in zip(*header_rows, strict=False):
            cell.string = index_cell.get_text() or cell.get_text()
        table.select("thead tr")[1].decompose()
    for cell in table.select("thead th"):
        cell.string = format_column_name(cell.get_text())

    first_cells = table.select("tr > th:first-child")
    if all(re.fullmatch(r"\d*|\.\.\.", cell.get_text()) for cell in first_cells):
        for cell in first_cells:
            cell.decompose()
    for cell in table.select("td"):
        if cell.get_text() in MISSING_VALUE_TEXTS:
            cell.clear()
    return re.sub(r"\n\s*", "", str(table))


def style_table(table: Tag, document: BeautifulSoup) -> None:
    """Add the classes and attributes that `report.css` uses, and collapse `table` if it is long."""
    column_names = []
    for cell in table.select("thead tr:first-child > th"):
        cell["data-heading"] = cell.get_text()
        column_names.append(cell.get_text())
    body_rows = [row.find_all(["th", "td"]) for row in table.select("tbody > tr")]
    widths = [_measure_longest_word(name) for name in column_names]
    for cells in body_rows:
        # Align from the right, because a row omits its leading cells where a cell above spans it.
        for cell, index in zip(reversed(cells), reversed(range(len(column_names))), strict=False):
            text = cell.get_text()
            widths[index] = max(widths[index], _measure_longest_word(text), len(text) // MAX_NARROW_TABLE_LINES)
            cell["data-heading"] = column_names[index]
            if estimate := ESTIMATE_PATTERN.fullmatch(text):
                cell.string = estimate["value"]
                cell.append(document.new_tag("span", attrs={"class": "interval"}, string=estimate["interval"]))
            elif len(text) > MAX_SHORT_CELL_CHARACTERS:
                cell["class"] = "long"
            elif text in VERDICTS:
                widths[index] = max(widths[index], len(text) + BADGE_PADDING_CHARACTERS)
                cell.clear()
                cell.append(document.new_tag("span", attrs={"class": f"badge {text.replace(' ', '-')}"}, string=text))

    is_wide = sum(widths) + len(widths) > MAX_NARROW_TABLE_CHARACTERS
    table.attrs = {"class": "wide"} if is_wide else {}
    container = table.wrap(document.new_tag("div", attrs={"class": "table"}))
    if len(body_rows) > MAX_EXPANDED_ROWS:
        details = container.wrap(document.new_tag("details"))
        details.insert(0, document.new_tag("summary", string=f"Show the table ({len(body_rows)} rows)"))


def _measure_longest_word(text: str) -> int:
    return max(map(len, text.split()), default=0)
