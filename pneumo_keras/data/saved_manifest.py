"""Load a saved manifest: a directory that describes a dataset without containing its images.

The directory has `images.csv`, with at least the manifest's `RECORDED_COLUMNS`, and `class-means.png`, with the mean
image of the normal class above that of the pneumonia class. Other files are ignored.
"""

from pathlib import Path

from pneumo_keras.data.dataset import CLASS_MEANS_FILE_NAME, Dataset
from pneumo_keras.data.manifest import RECORDED_COLUMNS
from pneumo_keras.data.synthetic import is_synthetic_dataset
from pneumo_keras.storage.csv_io import read_csv

MANIFEST_FILE_NAME = "images.csv"


def is_saved_manifest(path: Path) -> bool:
    """Return whether `path` is a saved manifest. A label table that is named `images.csv` does not make it one."""
    if not (path / MANIFEST_FILE_NAME).is_file() or not (path / CLASS_MEANS_FILE_NAME).is_file():
        return False
    with (path / MANIFEST_FILE_NAME).open(encoding="utf-8-sig", errors="replace") as file:
        column_names = file.readline().strip().split(",")
    return set(RECORDED_COLUMNS) <= set(column_names)


def load_saved_manifest(directory: Path) -> Dataset:
    """Return the dataset that the saved manifest in `directory` describes."""
    manifest = read_csv(directory / MANIFEST_FILE_NAME)
    return Dataset(directory, manifest, is_demo=is_synthetic_dataset(manifest), is_recorded=True)
