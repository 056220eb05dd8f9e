"""`pneumo runs`: list the runs in the cache or in an output directory, and format their table."""

import io
from pathlib import Path

import pandas as pd

from pneumo_keras.messages import InputError
from pneumo_keras.reporting.records import Records
from pneumo_keras.reporting.run_table import SCORE_COLUMNS, build_run_table
from pneumo_keras.reporting.tables import format_markdown_table
from pneumo_keras.storage.csv_io import write_csv
from pneumo_keras.storage.output_metadata import REPORT, read_metadata
from pneumo_keras.training.run_store import list_runs

# pandas leaves these unescaped, and LaTeX's default font encoding prints them as other characters.
LATEX_ESCAPES = str.maketrans({"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"})


def runs(out: str | Path | None = None) -> pd.DataFrame:
    """List the runs of image models.

    Args:
        out: A directory whose reports, archived reports and experiments to read. By default, the cache is read.

    Returns:
        One row per run, with its id, model, split, seed and scores. With `out`, each parameter that differs between
        the runs has a column.

    Raises:
        InputError: If `out` has no records of an image model.
    """
    if out is None:
        return list_runs()
    root_directory = Path(out).expanduser()
    directories = [
        path.parent
        for path in sorted(root_directory.rglob(REPORT.metadata_file))
        if not any(part.startswith(".") for part in path.relative_to(root_directory).parts)  # staging directories
        and "history.csv" in read_metadata(path.parent).get("files", ())
    ]
    if not directories:
        raise InputError(f"{out} has no records of an image model. Run `pneumo reproduce` with this --out first.")
    return build_run_table(map(Records.read, directories))


def format_runs(table: pd.DataFrame, output_format: str = "table") -> str:
    """Format a table of runs, with its text escaped for the format.

    Args:
        table: A result of `runs`, or some of its rows and columns.
        output_format: "table", "csv", "json", "markdown" or "latex".

    Returns:
        The text that `pneumo runs --format` prints.

    Raises:
        InputError: If `output_format` is none of those.
    """
    if output_format == "json":
        return table.to_json(orient="records", indent=2, double_precision=15)
    if output_format == "csv":
        buffer = io.StringIO()
        write_csv(table, buffer)
        return buffer.getvalue().rstrip("\n")
    cells = pd.DataFrame({name: [_format_cell(name, value) for value in table[name]] for name in table})
    if output_format == "markdown":
        return format_markdown_table(cells)
    if output_format == "latex":
        return cells.to_latex(index=False, escape=True).translate(LATEX_ESCAPES)
    if output_format != "table":
        raise InputError(f"output_format must be table, csv, json, markdown or latex, not {output_format!r}.")
    return cells.to_string(index=False) if len(table) else "The cache has no finished runs."


def _format_cell(column: str, value: object) -> str:
    """Return `value` on one line. Scores are rounded, and parameters are not."""
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return format(value, ".4f" if column in (*SCORE_COLUMNS, "val_loss") else ".12g")
    return " ".join(str(value).split())
