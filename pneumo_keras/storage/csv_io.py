"""Read and write CSV tables, so that values round-trip and a spreadsheet evaluates no text as a formula."""

import re
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

# The first characters that make a spreadsheet evaluate a cell, and the escape character, which must be escaped too.
FORMULA_PREFIX_PATTERN = r"[=+\-@\t\r']"
TEXT_COLUMNS = (
    "model",
    "split",
    "subset",
    "image",
    "patient",
    "folder",
    "sha256",
    "run_id",
    "mode",
    "claim",
    "verdict",
    "reason",
)


def escape_csv_formula(cell: Any) -> Any:
    """Prefix `cell` with an apostrophe if it is text that a spreadsheet would evaluate as a formula."""
    if isinstance(cell, str) and re.match(FORMULA_PREFIX_PATTERN, cell):
        return f"'{cell}"
    return cell


def round_probability(probability: float) -> float:
    """Round to 8 significant digits, which round-trip through CSV and preserve the ranking of tiny probabilities."""
    return float(f"{probability:.8g}")


def write_csv(table: "pd.DataFrame", path: Path | StringIO) -> None:
    """Write `table` without its index, with formulas escaped and floats at 12 significant digits."""
    text_columns = table.select_dtypes(exclude=["number", "bool"])
    escaped_columns = {name: table[name].map(escape_csv_formula) for name in text_columns}
    table.assign(**escaped_columns).to_csv(path, index=False, float_format="%.12g", lineterminator="\n")


def read_csv(path: Path | StringIO) -> "pd.DataFrame":
    """Read a table that `write_csv` wrote.

    Args:
        path: The CSV file, such as a report's `predictions.csv`.

    Returns:
        The table, with all text unescaped. Its `TEXT_COLUMNS` are strings, so an id such as `007` or `NA` is preserved.
    """
    import pandas as pd  # slow to import, and `pneumo predict` does not need it

    table = pd.read_csv(path, dtype=dict.fromkeys(TEXT_COLUMNS, str), keep_default_na=False, na_values=[""])
    for name in table.columns.intersection(TEXT_COLUMNS):
        table[name] = table[name].fillna("")
    for name in table.select_dtypes("str"):
        table[name] = table[name].str.removeprefix("'")
    return table
