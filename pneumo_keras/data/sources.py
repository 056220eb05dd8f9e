"""Load a dataset from any source that `--data` accepts."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pneumo_keras.data.archives import extract_archive
from pneumo_keras.data.dataset import CLASSES, Dataset
from pneumo_keras.data.directories import scan_directory
from pneumo_keras.data.download import download_kermany
from pneumo_keras.data.label_tables import ImageListing, find_label_tables, parse_table_options, read_label_table
from pneumo_keras.data.manifest import build_manifest
from pneumo_keras.data.saved_manifest import is_saved_manifest, load_saved_manifest
from pneumo_keras.data.synthetic import ensure_synthetic_dataset
from pneumo_keras.data.table_files import TABLE_SUFFIXES
from pneumo_keras.messages import InputError, format_items
from pneumo_keras.paths import REFERENCE_REPORTS_DIRECTORY

logger = logging.getLogger(__name__)

KERMANY_MANIFEST_DIRECTORY = REFERENCE_REPORTS_DIRECTORY / "data-audit"  # a saved manifest of the original files


def resolve_data_source(data: str | Path | None) -> str:
    """Return "demo", "recorded" or an absolute path. `data` defaults to `$PNEUMO_DATA`, then to the download."""
    data = data or os.environ.get("PNEUMO_DATA") or download_kermany()
    if data in ("demo", "recorded"):
        return str(data)
    path = Path(data).expanduser()
    if not path.exists():
        raise InputError(f"No such file or directory: {data}")
    return str(path.absolute())


def load_dataset(
    data: str | Path | None = None, columns: Mapping[str, Any] | None = None, **table_options: Any
) -> Dataset:
    """List and hash the images of a dataset. Their pixels are decoded later, on first use.

    Args:
        data: The path of a directory, an archive, a label table or a saved manifest; "demo" for synthetic images;
            or "recorded" for the saved manifest of the Kermany dataset. Default: `$PNEUMO_DATA` if it is set, and
            otherwise the Kermany dataset, which is downloaded once.
        columns: For a label table, the column name for the roles "file", "label", "patient", "fold" and "split".
        **table_options: For a label table: `images`, the directory of the image files, and `positive` and
            `negative`, the label values that count as pneumonia and as normal. These may also be keys of `columns`.

    Returns:
        The dataset. For a saved manifest, `is_recorded` is true and the pixels are unavailable.

    Raises:
        InputError: If `data` does not exist, an image header cannot be read, a label or split is ambiguous, or a
            class has no images.
    """
    source = resolve_data_source(data)
    options = parse_table_options(columns, **table_options)
    if source == "recorded":
        return load_saved_manifest(KERMANY_MANIFEST_DIRECTORY)
    path = ensure_synthetic_dataset() if source == "demo" else Path(source)
    if is_saved_manifest(path):
        return load_saved_manifest(path)

    if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
        listing = read_label_table(path, options)
    elif path.is_dir():
        listing = _list_directory(path, options)
    else:
        listing = _list_archive(path, options)

    missing_labels = {0, 1} - {entry.label for entry in listing.entries}
    if missing_labels:
        message = f"{path} has a single class: it needs {CLASSES[min(missing_labels)]} images too."
        raise InputError(f"{message} {listing.label_selection}".strip())
    return Dataset(
        listing.root,
        build_manifest(listing.root, listing.entries),
        is_demo=source == "demo",
        column_names=listing.column_names,
        label_selection=listing.label_selection,
        load_arguments={"data": source, "columns": options},
    )


def _list_directory(directory: Path, options: Mapping[str, Any]) -> ImageListing:
    if options:
        raise InputError("--column, --images, --positive and --negative require a label table, and --data has none.")
    return ImageListing(directory, scan_directory(directory), column_names={}, label_selection="")


def _list_archive(archive_path: Path, options: Mapping[str, Any]) -> ImageListing:
    """List the images of an archive from its label table or, unless it has exactly one, from its directories."""
    directory = extract_archive(archive_path).resolve()
    table_names = find_label_tables(directory, options)
    if len(table_names) == 1:
        logger.info(f"reading the label table {table_names[0]} in {archive_path.name}")
        return read_label_table(directory / table_names[0], options, archive_directory=directory)
    try:
        return _list_directory(directory, options)
    except InputError as error:
        if not table_names:
            raise
        raise InputError(
            f"{archive_path} contains several label tables. Extract it and pass one:{format_items(table_names)}"
        ) from error


def open_dataset(data: str | Path | None, columns: Mapping[str, Any] | None = None) -> Dataset:
    """Load a dataset for a command: require its image files, and log how it was interpreted."""
    dataset = load_dataset(data, columns)
    dataset.require_images()
    logger.warning(f"{dataset.description}. {dataset.load_summary}")
    return dataset
