"""`pneumo splits`: list the training, validation and test images of each split."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from pneumo_keras.data import Dataset, available_splits, load_dataset, make_split
from pneumo_keras.messages import InputError
from pneumo_keras.storage.atomic_write import write_atomically
from pneumo_keras.storage.csv_io import read_csv, write_csv
from pneumo_keras.studies.parameters import parse_numbers

logger = logging.getLogger(__name__)

SPLIT_TABLE_COLUMNS = ["split", "seed", "subset", "image", "patient", "label"]


def splits(
    data: str | Path | None = None,
    out: str | Path | None = None,
    seeds: str | Sequence[int] = (0,),
    *,
    columns: Mapping[str, Any] | None = None,
    **table_options: Any,
) -> pd.DataFrame:
    """Return the subset to which each split assigns each image.

    Args:
        data: A directory, an archive, a label table, "demo" or "recorded", as for `load_dataset`.
        out: A CSV file to which the table is also written.
        seeds: The random seeds, as integers or as text such as "0,1,2".
        columns: The label table's column name for each role, such as `{"patient": "MRN"}`.
        **table_options: `images`, `positive` and `negative`, as for `load_dataset`.

    Returns:
        One row for each split, seed and image, with the columns `split`, `seed`, `subset`, `image`, `patient` and
        `label`.

    Raises:
        InputError: If an argument is invalid, or if `out` exists and is not an unmodified split table of `data`.
    """
    seed_values = parse_numbers(seeds=seeds)
    dataset = load_dataset(data, columns, **table_options)
    logger.warning(f"{dataset.description}. {dataset.load_summary}")
    table = _build_split_table(dataset, seed_values)
    if out is None:
        return table

    output_path = Path(out).expanduser().resolve()
    if output_path.suffix.lower() != ".csv":
        raise InputError(f"--out must end in .csv, not {out}.")
    has_content = output_path.exists() and output_path.stat().st_size > 0
    if has_content and not _is_generated_table(output_path, dataset):
        raise InputError(f"{out} exists and is not a split table of these images. Move it, or choose another --out.")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(output_path) as temporary_path:
        write_csv(table, temporary_path)
    return table


def _build_split_table(dataset: Dataset, seeds: Sequence[int]) -> pd.DataFrame:
    tables = []
    for split_name in available_splits(dataset):
        for seed in seeds:
            for subset, rows in make_split(dataset, split_name, seed).subsets.items():
                images = dataset.manifest.loc[rows].assign(split=split_name, seed=seed, subset=subset)
                tables.append(images[SPLIT_TABLE_COLUMNS])
    return pd.concat(tables, ignore_index=True)


def _is_generated_table(path: Path, dataset: Dataset) -> bool:
    """Return whether the file equals the split table for its seeds, so that replacing it loses no edit."""
    with suppress(ValueError, TypeError):
        table = read_csv(path)
        if list(table) == SPLIT_TABLE_COLUMNS:
            expected_table = _build_split_table(dataset, table.seed.unique().tolist())
            return table.to_numpy().tolist() == expected_table.to_numpy().tolist()
    return False
