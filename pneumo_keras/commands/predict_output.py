"""The rows of `pneumo predict`, their CSV table and their summary."""

import csv
import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from pneumo_keras.messages import InputError
from pneumo_keras.storage.backups import write_with_backup
from pneumo_keras.storage.csv_io import escape_csv_formula

logger = logging.getLogger(__name__)

COLUMNS = ("image", "probability", "prediction", "note")
HEAT_MAP_COLUMNS = ("heatmap", "box", "overlay")
OUT_OF_SCOPE_PREFIX = "out of scope: "
NOT_SCORED_PREFIX = "not scored: "


@dataclass
class Prediction:
    """One row of the table that `predict` returns."""

    image: str
    probability: float | None = None
    prediction: int | None = None
    note: str = ""
    heatmap: np.ndarray | None = None
    box: tuple[float, ...] | None = None
    overlay: Image.Image | None = None

    @property
    def scored(self) -> bool:
        """Whether the row has a probability."""
        return self.probability is not None

    @property
    def rejected(self) -> bool:
        """Whether the image is out of scope. With `score_all`, it is scored as well."""
        return self.note.startswith(OUT_OF_SCOPE_PREFIX)

    @property
    def failed(self) -> bool:
        """Whether the file was unreadable or blank. Rejecting an image as out of scope is not a failure."""
        return self.note.startswith(NOT_SCORED_PREFIX)


def format_counts(rows: Sequence[Prediction]) -> str:
    """Return a line such as "5 scored, 2 out of scope, 0 unreadable or blank"."""
    scored_count = sum(row.scored for row in rows)
    rejected_count = sum(row.rejected for row in rows)
    failed_count = sum(row.failed for row in rows)
    overlap = " (also scored, because of --all)" if any(row.scored and row.rejected for row in rows) else ""
    return f"{scored_count} scored, {rejected_count} out of scope{overlap}, {failed_count} unreadable or blank"


def format_csv(rows: Sequence[Prediction]) -> bytes:
    """Return the `COLUMNS` of `rows` as UTF-8 CSV, with a header."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(COLUMNS)
    for row in rows:
        writer.writerow(escape_csv_formula(getattr(row, column)) for column in COLUMNS)
    return buffer.getvalue().encode(errors="backslashreplace")  # a file name need not be valid UTF-8


def validate_output_file(path: Path) -> None:
    """Raise `InputError` unless `path` is a CSV file that is absent, is empty or has the header of `format_csv`."""
    if path.suffix.lower() != ".csv":  # catches a mistyped `--out *.png`
        raise InputError(f"--out must be a file whose name ends in .csv, not {path}.")
    if path.exists() and not _is_replaceable(path):
        raise InputError(f"{path} exists and is not an output of `pneumo predict`. Move it, or choose another --out.")


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.readline().strip("\n") == ",".join(COLUMNS) or path.stat().st_size == 0


def write_output_file(rows: Sequence[Prediction], path: Path) -> None:
    """Write `rows` to `path` as CSV. A different table at `path` is kept under another name."""
    if backup_path := write_with_backup(path.resolve(), format_csv(rows)):
        logger.warning(f"{path} held a different table, which is now {backup_path}")
