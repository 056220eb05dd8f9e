"""Read the non-empty cells of an Excel workbook.

`openpyxl.load_workbook` rejects a workbook whose styles it cannot parse, and pads each row to the farthest cell. This
module calls openpyxl's parsers for the values only, so memory use is proportional to the number of non-empty cells.
"""

import zipfile
import zlib
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import iterparse

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import range_boundaries
from openpyxl.worksheet._reader import ROW_TAG, WorkSheetParser

from pneumo_keras.messages import InputError

MAX_EXACT_INTEGER = 10**15  # Excel keeps 15 significant digits
PARSER_ERRORS = (zipfile.BadZipFile, zlib.error, OSError, LookupError, SyntaxError, TypeError, ValueError)

type Worksheet = dict[int, dict[int, str]]  # text by row number and column number


def read_worksheets(path: Path, max_bytes: int) -> dict[str, Worksheet]:
    """Return each worksheet by name.

    Raises:
        InputError: If `path` is not a workbook, or if its XML expands to more than `max_bytes`.
    """
    try:
        reader = ExcelReader(path, read_only=True, data_only=True, keep_links=False)
        with reader.archive as archive:
            xml_members = [member for member in archive.infolist() if member.filename.endswith(".xml")]
            if sum(member.file_size for member in xml_members) > max_bytes:
                raise ValueError(f"it expands to more than the limit of {max_bytes / 1e6:g} MB")
            reader.read_manifest()
            reader.read_strings()
            reader.read_workbook()
            worksheets = {}
            for sheet, relationship in reader.parser.find_sheets():
                with archive.open(relationship.target) as file:
                    worksheets[sheet.name] = _read_worksheet(file, reader.shared_strings)
            return worksheets
    except PARSER_ERRORS as error:
        raise InputError(f"Cannot read {path} as a workbook ({error}). Save it as 'CSV UTF-8'.") from error


def _read_worksheet(file: IO[bytes], shared_strings: list[str]) -> Worksheet:
    parser = WorkSheetParser(file, shared_strings, data_only=True)
    rows = {}
    for _, element in iterparse(file):
        if element.tag == ROW_TAG:
            row_number, cells = parser.parse_row(element)
            if row := {cell["column"]: text for cell in cells if (text := _format_cell(cell["value"]))}:
                rows[row_number] = row
            element.clear()
        elif element.tag.endswith("}mergeCell"):  # these elements follow the rows
            _fill_merged_range(rows, element.attrib["ref"])
    return rows


def _format_cell(value: Any) -> str:
    """Return the text of a cell. An integer that Excel has truncated is returned in scientific notation."""
    if value is None:
        return ""
    if type(value) in (int, float) and value % 1 == 0:
        return str(int(value)) if abs(value) < MAX_EXACT_INTEGER else f"{value:.14E}"
    return str(value).strip()


def _fill_merged_range(rows: Worksheet, reference: str) -> None:
    """Copy the value of a merged range such as `C2:C7`, which only its first cell stores, to its non-empty rows."""
    column, first_row, _, last_row = range_boundaries(reference)
    if text := rows.get(first_row, {}).get(column):
        for row_number in range(first_row + 1, last_row + 1):
            if row_number in rows:
                rows[row_number][column] = text
