"""Read a table of strings from a delimited text file or an Excel workbook.

The reader detects the delimiter, and skips title rows, empty rows and repeated header rows.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import pandas as pd

from pneumo_keras.messages import InputError

WORKBOOK_SUFFIXES = {".xlsx", ".xlsm"}
TABLE_SUFFIXES = {".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES}
DELIMITERS = ",;\t|"
MAX_HEADER_ROW = 100
MAX_TABLE_BYTES = 200 * 10**6
MAX_TABLE_CELLS = 20 * 10**6
# A name with a suffix, such as `a.png`, or a numbered name without one, such as `scan_01`.
FILE_NAME_PATTERN = re.compile(r"\w\.[A-Za-z][A-Za-z0-9]{2,4}$|^\S*[/\\_-]\S*\d\S*$")

type Row = dict[int, str]  # the non-empty cells, by column number
type HeaderPredicate = Callable[[list[str]], bool]


class MissingHeaderError(InputError):
    """A file has no header row with the required columns."""


def read_table(path: Path, is_header: HeaderPredicate, required_columns: str) -> pd.DataFrame:
    """Read the rows below the first header row of a file.

    Args:
        path: A workbook, or a text file in UTF-8, Windows-1252 or, with a byte order mark, UTF-16.
        is_header: Returns whether a row of cells is the header.
        required_columns: Describes the header, for the error message.

    Returns:
        A table of stripped strings, indexed by the row numbers that a spreadsheet shows.

    Raises:
        InputError: If the file is unreadable, has no header or no rows, or has a header on several worksheets.
    """
    read_rows = _read_workbook if path.suffix.lower() in WORKBOOK_SUFFIXES else _read_delimited_text
    rows = read_rows(path, is_header)
    if not rows:
        raise MissingHeaderError(f"{path} needs a header row with the columns {required_columns}.")
    return _build_table(path, rows)


def _read_workbook(path: Path, is_header: HeaderPredicate) -> dict[int, Row]:
    """Return the header and the non-empty rows below it, by row number. The result is empty if there is no header."""
    from pneumo_keras.data.workbooks import read_worksheets  # slow to import

    tables = {}
    for name, rows in read_worksheets(path, MAX_TABLE_BYTES).items():
        header_number = _find_header(((number, list(row.values())) for number, row in rows.items()), is_header)
        if header_number:
            tables[name] = {number: row for number, row in rows.items() if number >= header_number}
    if len(tables) > 1:
        raise InputError(f"{path} has a matching table on several worksheets: {', '.join(tables)}. Merge them.")
    return next(iter(tables.values()), {})


def _read_delimited_text(path: Path, is_header: HeaderPredicate) -> dict[int, Row]:
    """Return the same as `_read_workbook`, for the first of the `DELIMITERS` that gives a header."""
    from bs4 import UnicodeDammit  # slow to import

    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TABLE_BYTES / 1e6:g} MB for a table.")
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup
    for delimiter in DELIMITERS:
        header_number = _find_header(_parse_rows(path, text, delimiter), is_header)
        if not header_number:
            continue
        rows = {}
        for number, cells in islice(_parse_rows(path, text, delimiter), header_number - 1, None):
            if number == header_number:
                column_count = len(cells)
            _check_row(f"{path}, row {number}", cells, delimiter, column_count)
            if any(cells):
                rows[number] = {column: cell for column, cell in enumerate(cells, 1) if cell}
        return rows
    return {}


def _parse_rows(path: Path, text: str | None, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the stripped cells of each row."""
    number = 0
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for number, cells in enumerate(reader, 1):
            yield number, [cell.replace("\0", "").strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, row {number + 1}: a quotation mark is never closed ({error}).") from error


def _find_header(rows: Iterable[tuple[int, list[str]]], is_header: HeaderPredicate) -> int | None:
    return next((number for number, cells in islice(rows, MAX_HEADER_ROW) if is_header(cells)), None)


def _check_row(location: str, cells: list[str], delimiter: str, column_count: int) -> None:
    """Raise `InputError` if a quoting error has split a cell, or merged several rows into one cell.

    A multiline cell is valid, unless a continuation line contains both `delimiter` and a file name.
    """
    continuation_lines = [line for cell in cells if "\n" in cell for line in cell.split("\n")[1:]]
    for line in continuation_lines:
        fields = line.replace('"', "").split(delimiter)
        if len(fields) > 1 and any(FILE_NAME_PATTERN.search(field.strip()) for field in fields):
            raise InputError(f"{location}: an unmatched quotation mark merges the next rows into one cell. Remove it.")
    if any(cells[column_count:]):
        raise InputError(
            f"{location} has {len(cells)} cells, but the header has {column_count}. "
            f"Put quotation marks around a value that contains {delimiter!r}."
        )


def _build_table(path: Path, rows: dict[int, Row]) -> pd.DataFrame:
    """Build a table whose header is the first of `rows`, without the columns that are entirely empty."""
    header = next(iter(rows.values()))
    columns = sorted(set().union(*rows.values()))
    if len(rows) * len(columns) > MAX_TABLE_CELLS:
        raise InputError(f"{path} has more than the limit of {MAX_TABLE_CELLS:,} cells. Delete the unused columns.")
    data_rows = {number: [row.get(column, "") for column in columns] for number, row in rows.items() if row != header}
    if not data_rows:
        raise InputError(f"{path} has no rows below its header.")
    column_names = []
    name_counts: Counter[str] = Counter()
    for column in columns:
        name = header.get(column, f"column {column}")
        column_names.append(name + " " * name_counts[name])  # trailing spaces make duplicate names unique
        name_counts[name] += 1
    return pd.DataFrame.from_dict(data_rows, orient="index", columns=column_names)
