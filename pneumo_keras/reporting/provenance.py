"""Describe a dataset for the metadata of an output, and name it on a page."""

import re
from collections.abc import Mapping
from typing import Any

from pneumo_keras.data import Dataset

PUBLIC_DATASET_NAMES = {  # by fingerprint
    "c4407362331ae958edd3d0bd": "NIH ChestX-ray14 radiographs, mostly of adults",
    "a70aa84b9416f70385415a6f": "RSNA Pneumonia Detection Challenge radiographs of children at the NIH Clinical Center",
}


def describe_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return the description, image count, fingerprint and label selection of `dataset`, without any local path."""
    metadata = {"description": dataset.description, "images": len(dataset), "fingerprint": dataset.fingerprint}
    if dataset.label_selection:
        metadata["labels"] = dataset.label_selection
    return metadata


def format_dataset_name(metadata: Mapping[str, Any]) -> str:
    """Return the description in a dataset's `metadata`, with a name in place of a bare "images".

    A user's dataset is named by its fingerprint, because a path can identify a patient.
    """
    fingerprint = metadata["fingerprint"]
    name = PUBLIC_DATASET_NAMES.get(fingerprint, f"user-supplied images with fingerprint {fingerprint[:8]}")
    return re.sub(r"^([\d,]+) images", rf"\1 {name}", metadata["description"])
