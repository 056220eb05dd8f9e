"""Read an external model's predictions, and match each row to a test image of the Kermany set."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from pneumo_keras.data import Dataset, make_split
from pneumo_keras.data.column_roles import normalize_column_name
from pneumo_keras.data.images import KNOWN_SUFFIXES
from pneumo_keras.data.label_values import LABEL_BY_VALUE, normalize_label_value
from pneumo_keras.data.table_files import read_table
from pneumo_keras.data.text import normalize_text
from pneumo_keras.evaluation.predictions import RUN_COLUMNS, build_prediction_table
from pneumo_keras.messages import InputError, format_items

logger = logging.getLogger(__name__)

REQUIRED_COLUMNS = {"image", "probability"}
IMAGE_SUFFIXES = [*KNOWN_SUFFIXES, ".npy", ".pt"]
SUFFIX_PATTERN = re.compile(f"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})+$")


def read_prediction_file(path: Path, dataset: Dataset) -> list[pd.DataFrame]:
    """Return a prediction table for each run in the file, in the order of the run's test images in `dataset`."""
    table = read_table(path, _is_header_row, "'image' and 'probability'")
    has_percent_header = any("%" in name and normalize_column_name(name) == "probability" for name in table)
    table = table.rename(columns=normalize_column_name)
    repeated_columns = table.columns[table.columns.duplicated()]
    ambiguous_columns = repeated_columns.intersection([*REQUIRED_COLUMNS, *RUN_COLUMNS, "prediction"])
    if len(ambiguous_columns):
        raise InputError(f"{path} has several columns named '{ambiguous_columns[0]}'.")
    defaults = {"model": path.stem, "split": "official", "seed": "0"}
    table = table.assign(**{column: value for column, value in defaults.items() if column not in table})
    table = table[(table.image != "") | (table.probability != "")]  # drops stray cells
    table = _parse_columns(_select_test_rows(table, path), path, has_percent_header)
    return [_match_test_images(rows, path, dataset) for _, rows in table.groupby(RUN_COLUMNS, sort=False)]


def normalize_image_name(name: str) -> str:
    """Return the normalized file name in the path `name`, without its image suffixes."""
    file_name = re.split(r"[/\\]", name)[-1]
    return SUFFIX_PATTERN.sub("", normalize_text(file_name))


def _is_header_row(cells: Iterable[str]) -> bool:
    return {normalize_column_name(cell) for cell in cells} >= REQUIRED_COLUMNS


def _select_test_rows(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    if "subset" in table:
        is_test = table.subset.str.lower() == "test"
        if not is_test.all():
            logger.warning(f"{path.name}: skipping {(~is_test).sum():,} rows whose subset is not test")
            table = table[is_test]
    if table.empty:
        raise InputError(f"{path} has no test rows.")
    return table


def _parse_numbers(cells: pd.Series) -> pd.Series:
    return pd.to_numeric(cells.str.replace(",", "."), errors="coerce")


def _parse_probabilities(cells: pd.Series, has_percent_header: bool) -> tuple[pd.Series, str]:
    """Return the probabilities, with NaN for a cell in another format, and a description of the column's format."""
    cells = cells.map(normalize_text)
    has_percent_sign = cells.str.contains("%")
    numbers = _parse_numbers(cells.str.strip("% "))
    if has_percent_sign.any():
        return numbers.where(has_percent_sign) / 100, "a percentage from 0% to 100%, as in other rows"
    if has_percent_header and numbers.max() > 1:  # a workbook stores a cell that displays 97% as 0.97
        return numbers / 100, "a percentage from 0 to 100"
    return numbers, "a probability from 0 to 1. For percentages, name the column 'probability (%)'"


def _parse_columns(table: pd.DataFrame, path: Path, has_percent_header: bool) -> pd.DataFrame:
    """Convert the numeric columns from text, or raise an `InputError` that lists the invalid cells."""
    probabilities, probability_format = _parse_probabilities(table.probability, has_percent_header)
    parsed = {"probability": probabilities, "seed": _parse_numbers(table.seed)}
    checks = [
        ("probability", probabilities.between(0, 1), probability_format),
        ("seed", parsed["seed"].between(0, 2**32 - 1) & (parsed["seed"] % 1 == 0), "a seed"),
        ("model", table.model != "", "a model name"),
    ]
    for column in table.columns.intersection(["prediction", "label"]):
        parsed[column] = table[column].map(normalize_label_value).map(LABEL_BY_VALUE)
        checks.append((column, parsed[column].notna(), f"a {column} of 0 or 1"))
    errors = [
        f"row {row_number} ({table.image[row_number]}): '{cell}' is not {expected}"
        for column, is_valid, expected in checks
        for row_number, cell in table[column][~is_valid].items()
    ]
    if errors:
        raise InputError(f"Cannot use {path}:{format_items(errors)}")
    return table.assign(**parsed, split=table.split.str.lower()).astype({"seed": int})


def _match_test_images(rows: pd.DataFrame, path: Path, dataset: Dataset) -> pd.DataFrame:
    """Return the prediction table of one run, whose `rows` must list each test image once and no other image."""
    model, split, seed = rows[RUN_COLUMNS].iloc[0]
    test_manifest = dataset.manifest.loc[make_split(dataset, split, seed).test]
    expected_names = test_manifest.image.map(normalize_image_name)
    provided_names = rows.image.map(normalize_image_name)
    images_by_error = {
        "missing": test_manifest.image[~expected_names.isin(provided_names)],
        "not in the test set": rows.image[~provided_names.isin(expected_names)],
        "repeated": rows.image[provided_names.duplicated()],
    }
    details = "".join(
        f"\n{len(images):,} {error}:{format_items(images)}" for error, images in images_by_error.items() if len(images)
    )
    if details:
        raise InputError(
            f"{path} needs one row for each of the {len(test_manifest)} test images of the {split} split, seed {seed}, "
            f"which `pneumo splits` lists. For the model '{model}':{details}"
        )

    rows = rows.set_index(provided_names).loc[expected_names]
    if "label" in rows:
        mislabeled_images = rows.image[rows.label.to_numpy() != test_manifest.label.to_numpy()]
        if len(mislabeled_images):
            raise InputError(
                f"The labels of these images in {path} differ from the dataset's, in which 1 is pneumonia:"
                f"{format_items(mislabeled_images)}"
            )
    table = build_prediction_table(test_manifest, rows.probability, model=model, split=split, seed=seed, subset="test")
    if "prediction" in rows:
        table["prediction"] = rows.prediction.to_numpy(int)
    return table
