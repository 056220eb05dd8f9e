"""Build the manifest: a table with one row of metadata per image. `Dataset` documents its columns."""

import hashlib
import io
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

import pandas as pd

from pneumo_keras.data.images import open_image, read_files_with_progress
from pneumo_keras.data.kermany import parse_kermany_patients
from pneumo_keras.data.masks import is_mask_or_blank
from pneumo_keras.data.patients import assign_patients, compute_patient_groups
from pneumo_keras.messages import InputError, format_items

logger = logging.getLogger(__name__)

EXTRA_COLUMN_PREFIX = "other: "  # marks the label table's fold column, and its columns that have no role
VIEW_COLUMN_PATTERN = re.compile(rf"{EXTRA_COLUMN_PREFIX}\s*(view(.?position)?|projection|ap.?pa)\s*", re.IGNORECASE)
# The columns of a saved manifest. Paths and a label table's extra columns are omitted for privacy.
RECORDED_COLUMNS = [
    "image",
    "label",
    "kind",
    "folder",
    "patient",
    "patient_source",
    "sha256",
    "bytes",
    "width",
    "height",
    "mode",
    "group",
]


@dataclass(frozen=True)
class ImageEntry:
    """An image as listed by a directory scan or a label table, before its file is read."""

    path: str  # relative to the dataset's root directory
    label: int
    folder: str  # the predefined split: "train", "val", "test" or ""
    patient: str = ""
    extra_columns: Mapping[str, str] = field(default_factory=dict, compare=False)  # the label table's extra columns

    @property
    def name(self) -> str:
        """The file name, without directories."""
        return self.path.rpartition("/")[2]


def build_manifest(root_directory: Path, entries: Sequence[ImageEntry]) -> pd.DataFrame:
    """Read the file of each entry and return the manifest, sorted independently of the directory layout.

    Masks and blank images are skipped with a warning.
    """
    entries = sorted(
        entries, key=lambda entry: (entry.label, get_natural_sort_key(entry.name), entry.folder, entry.path)
    )
    entries, manifest = _read_radiographs(root_directory, entries)
    paths = [entry.path for entry in entries]
    labels = [entry.label for entry in entries]

    manifest["path"] = pd.Series(paths, dtype=object)  # pandas's string dtype requires valid UTF-8
    manifest["image"] = _build_unique_names(paths)
    manifest["label"] = labels
    manifest["kind"] = list(map(infer_etiology, paths, labels))
    manifest["folder"] = [entry.folder for entry in entries]

    patients = assign_patients(
        table_ids=[entry.patient for entry in entries],
        header_ids=manifest.pop("header_patient_id").tolist(),
        paths=paths,
        kermany_ids=parse_kermany_patients([entry.name for entry in entries], labels),
    )
    manifest = manifest.join(patients)
    manifest["group"] = compute_patient_groups(manifest.patient, manifest.sha256)
    extra_columns = pd.DataFrame([entry.extra_columns for entry in entries])
    return manifest.join(extra_columns.add_prefix(EXTRA_COLUMN_PREFIX))


def get_recorded_columns(manifest: pd.DataFrame) -> pd.DataFrame:
    """Return the `RECORDED_COLUMNS`, and `view` (AP or PA) if the label table has a column for it."""
    for column in manifest:
        if VIEW_COLUMN_PATTERN.fullmatch(column):
            views = manifest[column].str.strip().str.upper()
            return manifest[RECORDED_COLUMNS].assign(view=views.where(views.isin(["AP", "PA"])))
    return manifest[RECORDED_COLUMNS]


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a key that compares digits as numbers, so that person2 sorts before person10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def infer_etiology(path: str, label: int) -> str:
    """Return "normal", "bacterial" or "viral", or "pneumonia" if `path` names no cause."""
    if not label:
        return "normal"
    causes = re.findall("bacteria|virus|viral", path.lower())
    if not causes:
        return "pneumonia"
    return "bacterial" if causes[-1] == "bacteria" else "viral"


def _read_radiographs(root_directory: Path, entries: Sequence[ImageEntry]) -> tuple[list[ImageEntry], pd.DataFrame]:
    """Return the entries that are neither masks nor blank images, and a row of file metadata for each."""
    absolute_paths = [root_directory / entry.path for entry in entries]
    metadata = pd.DataFrame(read_files_with_progress(_read_file_metadata, absolute_paths, "hashing images"))
    is_skipped = metadata.pop("is_mask_or_blank")
    radiographs = list(compress(entries, ~is_skipped))
    if is_skipped.any():
        skipped_paths = format_items(entry.path for entry in compress(entries, is_skipped))
        if {entry.label for entry in radiographs} != {entry.label for entry in entries}:
            raise InputError(f"A class has no radiographs, only masks or blank images:{skipped_paths}")
        logger.warning(f"Skipped {is_skipped.sum():,} masks or blank images, which are not radiographs:{skipped_paths}")
    return radiographs, metadata[~is_skipped].reset_index(drop=True)


def _read_file_metadata(path: Path) -> dict[str, Any]:
    content = path.read_bytes()
    image_file = open_image(io.BytesIO(content))
    width, height = image_file.size
    return {
        "sha256": hashlib.sha256(content).hexdigest(),
        "bytes": len(content),
        "width": width,
        "height": height,
        "mode": image_file.mode,
        "is_decoder_independent": image_file.is_decoder_independent,
        "header_patient_id": image_file.patient,
        "is_mask_or_blank": is_mask_or_blank(image_file, content),
    }


def _build_unique_names(paths: Sequence[str]) -> pd.Series:
    """Return the file names, with duplicates prefixed by the fewest parent directories that make them unique.

    Output tables identify images by these names, so that they contain no local paths.
    """
    path_parts = pd.Series([path.encode(errors="backslashreplace").decode().split("/") for path in paths])
    names = path_parts.str[-1]
    duplicate_parts = path_parts[names.duplicated(keep=False)]
    for depth in range(2, path_parts.str.len().max() + 1):
        qualified_names = duplicate_parts.str[-depth:].str.join("/")
        names[qualified_names.index] = qualified_names
        if qualified_names.is_unique:
            break
    return names
