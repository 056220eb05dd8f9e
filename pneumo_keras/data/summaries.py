"""Describe in text where a dataset's labels, patients and splits were read from."""

from collections.abc import Mapping

import pandas as pd

from pneumo_keras.data.patients import DIRECTORY_SOURCE, LABEL_TABLE_SOURCE

DIRECTORY_NAMES_TEXT = "directory names"


def format_load_summary(manifest: pd.DataFrame, column_names: Mapping[str, str], label_selection: str) -> str:
    """Return the text of `Dataset.load_summary`."""
    source_by_role = {role: f"the column '{name}'" for role, name in column_names.items()}
    labels = _describe_labels(manifest, source_by_role.get("label", DIRECTORY_NAMES_TEXT))
    if label_selection:
        labels += f". {label_selection}"
    patients = _describe_patients(manifest, source_by_role.get("patient", "the label table"))
    splits = _describe_splits(manifest, source_by_role.get("split", DIRECTORY_NAMES_TEXT))
    return f"Labels: {labels}. Patients: {patients}. Splits: {splits}."


def _describe_labels(manifest: pd.DataFrame, source: str) -> str:
    pneumonia_count = manifest.label.sum()
    return f"{len(manifest) - pneumonia_count:,} normal and {pneumonia_count:,} pneumonia, from {source}"


def _describe_patients(manifest: pd.DataFrame, table_source: str) -> str:
    known_rows = manifest[manifest.patient_source.fillna("") != ""]
    if known_rows.empty:
        return "unknown"
    display_names = {LABEL_TABLE_SOURCE: table_source, DIRECTORY_SOURCE: DIRECTORY_NAMES_TEXT}
    sources = " and ".join(display_names.get(source, source) for source in known_rows.patient_source.unique())
    text = f"{known_rows.patient.nunique():,}, from {sources}"
    if len(known_rows) < len(manifest):
        text += f", and unknown for {len(manifest) - len(known_rows):,} images"
    return text


def _describe_splits(manifest: pd.DataFrame, source: str) -> str:
    if (manifest.folder == "").all():
        return "none predefined"
    counts = ", ".join(f"{count:,} {name}" for name, count in manifest.folder.value_counts().items())
    return f"{counts}, from {source}"
