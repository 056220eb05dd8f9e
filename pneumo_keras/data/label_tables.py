"""Read a label table: a CSV file or a workbook with one row per image."""

import logging
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pandas as pd

from pneumo_keras.data.column_roles import COLUMN_ROLES, assign_roles, find_candidate_columns, parse_split_column
from pneumo_keras.data.directories import infer_splits
from pneumo_keras.data.file_listing import list_files
from pneumo_keras.data.file_matching import match_files
from pneumo_keras.data.label_values import parse_label_column
from pneumo_keras.data.manifest import ImageEntry
from pneumo_keras.data.patients import SCIENTIFIC_NOTATION_PATTERN, normalize_patient_id
from pneumo_keras.data.table_files import TABLE_SUFFIXES, MissingHeaderError, read_table
from pneumo_keras.data.text import is_missing_value
from pneumo_keras.messages import InputError, format_items

logger = logging.getLogger(__name__)


class ImageListing(NamedTuple):
    """The images of a dataset, before their files are read."""

    root: Path
    entries: list[ImageEntry]
    column_names: dict[str, str]  # by role
    label_selection: str  # describes the `positive` and `negative` options, and is empty without them


def parse_table_options(
    columns: Mapping[str, Any] | None = None,
    images: str | Path | None = None,
    positive: Any = (),
    negative: Any = (),
) -> dict[str, Any]:
    """Validate the options for reading a label table, and merge them into one JSON-serializable dict.

    Args:
        columns: Column names by role. It may also contain the other three options, which then take precedence,
            because a notebook has only this parameter.
        images: The image directory, if it is not the table's directory.
        positive: One label value or a list of them, to count as pneumonia.
        negative: One label value or a list of them, to count as normal.

    Returns:
        The options that are set. The result is itself a valid value of `columns`.

    Raises:
        InputError: If a role is unknown, or if `images` is not a directory.
    """
    options: dict[str, Any] = {"images": images, "positive": positive, "negative": negative} | dict(columns or {})
    if unknown_roles := set(options) - {*COLUMN_ROLES, "images", "positive", "negative"}:
        raise InputError(f"A column role must be one of {', '.join(COLUMN_ROLES)}, not '{min(unknown_roles)}'.")
    for role in options.keys() & COLUMN_ROLES:
        options[role] = str(options[role])  # YAML reads a name such as 2024 as a number
    if options["images"]:
        image_directory = Path(str(options["images"])).expanduser()
        if not image_directory.is_dir():
            raise InputError(f"--images must be a directory, and {image_directory} is not one.")
        options["images"] = str(image_directory.resolve())
    for name in ("positive", "negative"):
        values = options[name] if isinstance(options[name], list | tuple | set) else [options[name]]
        options[name] = [str(value) for value in values if value is not None]
    return {name: value for name, value in options.items() if value or name in COLUMN_ROLES}


def find_label_tables(directory: Path, options: Mapping[str, Any]) -> list[str]:
    """Return the relative paths of the files under `directory` whose header has a file and a label column."""
    table_names = []
    for path in list_files(directory):
        if path.suffix.lower() in TABLE_SUFFIXES:
            with suppress(MissingHeaderError):
                _read_rows(directory / path, _get_overrides(options))
                table_names.append(str(path))
    return table_names


def read_label_table(
    table_path: Path, options: Mapping[str, Any], archive_directory: Path | None = None
) -> ImageListing:
    """Return the images that a label table lists.

    Args:
        table_path: The label table.
        options: A result of `parse_table_options`.
        archive_directory: The extracted archive that contains the table and its images, if there is one.
    """
    overrides = _get_overrides(options)
    table = _read_rows(table_path, overrides)
    column_by_role = assign_roles(table, overrides)
    file_column = column_by_role["file"]
    table = table[(table[file_column] != "") | (table[column_by_role["label"]] != "")]  # drops stray cells
    if table.empty:
        raise InputError(f"{table_path} has no rows with a file or a label.")
    labels, label_selection = parse_label_column(
        table, column_by_role["label"], options.get("positive", ()), options.get("negative", ())
    )
    excluded_row_by_file = {cell: row for row, cell in table[file_column].drop(labels.index).items()}
    table = table.loc[labels.index]
    file_cells = table[file_column].to_dict()
    root, paths, problems = match_files(
        table_path, table, file_column, labels, options.get("images"), archive_directory
    )

    if "split" in column_by_role:
        splits = _read_splits(table_path, table[column_by_role["split"]], is_override="split" in overrides)
    elif "split" in overrides or problems:
        splits = dict.fromkeys(paths, "")
    else:
        split_by_directory = infer_splits(PurePosixPath(path).parent for path in paths.values())
        splits = {row: split_by_directory[PurePosixPath(path).parent] for row, path in paths.items()}

    entries = {}
    for row, cells, label in zip(table.index, table.to_dict("records"), labels, strict=True):
        patient = normalize_patient_id(cells[column_by_role["patient"]]) if "patient" in column_by_role else ""
        if SCIENTIFIC_NOTATION_PATTERN.fullmatch(patient):
            problems[row] = "a spreadsheet has rounded the patient id to scientific notation. Store the ids as text"
        elif label == 0 and file_cells[row] in excluded_row_by_file:
            problems[row] = f"{file_cells[row]} is also in row {excluded_row_by_file[file_cells[row]]}, as not normal"
        elif row not in problems:
            entries[row] = ImageEntry(paths[row], label, splits[row], patient, _get_extra_cells(cells, column_by_role))

    duplicate_rows = _find_duplicate_rows(entries)
    for row, first_row in duplicate_rows.items():
        if entries[row] != entries[first_row]:
            problems[row] = f"{file_cells[row]} is also in row {first_row}, with another label, patient or split"
        elif "fold" in column_by_role and table.loc[[row, first_row], column_by_role["fold"]].nunique() > 1:
            problems[row] = f"{file_cells[row]} is also in row {first_row}, with another fold"
    if problems:
        message = f"Cannot use {table_path}:" + format_items(f"row {row}: {problems[row]}" for row in sorted(problems))
        if not paths and "images" not in options:
            message += "\nIf the images are in another directory, pass it with --images."
        raise InputError(message)
    if duplicate_rows:
        duplicates = (f"row {row} repeats row {first_row}" for row, first_row in duplicate_rows.items())
        logger.warning(f"{table_path.name}: ignoring duplicate rows:{format_items(duplicates, max_items=3)}")
    unique_entries = [entry for row, entry in entries.items() if row not in duplicate_rows]
    return ImageListing(root, unique_entries, column_by_role, label_selection)


def _get_overrides(options: Mapping[str, Any]) -> dict[str, str]:
    return {role: name for role, name in options.items() if role in COLUMN_ROLES}


def _read_rows(table_path: Path, overrides: Mapping[str, str]) -> pd.DataFrame:
    """Read the rows below the first row that names both a file column and a label column."""

    def is_header(cells: list[str]) -> bool:
        return all(find_candidate_columns(role, cells, overrides) for role in ("file", "label"))

    required_columns = (
        f"'{overrides.get('file', 'file')}' and '{overrides.get('label', 'label')}'. "
        "Select other columns with --column file=NAME and --column label=NAME"
    )
    return read_table(table_path, is_header, required_columns)


def _read_splits(table_path: Path, column: pd.Series, is_override: bool) -> dict[int, str]:
    """Return the split of each row. A Boolean column is accepted only if the user selected it."""
    splits = parse_split_column(column, allow_flag=is_override)
    unknown_values = column[splits == ""].drop_duplicates()
    if not unknown_values.empty:
        raise InputError(
            f"The column '{column.name}' of {table_path} appears to be the split column. Set its values to train, "
            "val or test, select a column with --column split=NAME, or ignore it with --column split=none:"
            + format_items(f"row {row}: unknown split '{value}'" for row, value in unknown_values.items())
        )
    return splits.to_dict()


def _get_extra_cells(cells: Mapping[str, str], column_by_role: Mapping[str, str]) -> dict[str, str]:
    """Return a row's cells in the fold column and in those without a role, with "" for a missing value."""
    return {
        name: "" if is_missing_value(value) else unicodedata.normalize("NFC", value)
        for name, value in cells.items()
        if name not in column_by_role.values() or name == column_by_role.get("fold")
    }


def _find_duplicate_rows(entries: Mapping[int, ImageEntry]) -> dict[int, int]:
    """Map each row that repeats an image path to the first row with that path."""
    first_row_by_path: dict[str, int] = {}
    duplicate_rows = {}
    for row, entry in entries.items():
        first_row = first_row_by_path.setdefault(entry.path, row)
        if first_row != row:
            duplicate_rows[row] = first_row
    return duplicate_rows
