"""Format a pandas table for a notebook and its report."""

from collections.abc import Mapping

import pandas as pd
from IPython.display import Markdown

from pneumo_keras.reporting.tables import format_readable_table


def format_table(table: pd.DataFrame, formats: str | Mapping[str, str] = "") -> Markdown:
    """Return `table` for display, with readable column names, without its index and with missing values left blank.

    Args:
        table: The table. A named index becomes its first columns.
        formats: A format spec such as ".1%" for all floats, or one for each column. By default, rates are
            percentages, and each other column has one format that suits its values.
    """
    if any(table.index.names):
        table = table.reset_index()
    return Markdown(format_readable_table(table, formats))
