"""Audit a dataset for duplicates, train-test leakage and shortcuts (metadata that predicts the label)."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pneumo_keras.data.dataset import Dataset
from pneumo_keras.data.splits import available_splits, make_split
from pneumo_keras.messages import InputError

COLUMN_BY_ETIOLOGY = {"normal": "normal", "bacterial": "bacterial", "viral": "viral", "pneumonia": "cause not given"}
COLOR_MODES = ("RGB", "RGBA", "CMYK", "YCbCr")
MIN_GROUPS_PER_CLASS = 10  # for cross-validation


def count_images(dataset: Dataset) -> list[dict[str, Any]]:
    """Count the images, patients and etiologies of each predefined split and of the entire dataset."""
    manifest = dataset.manifest
    etiologies = [etiology for etiology in COLUMN_BY_ETIOLOGY if (manifest.kind == etiology).any()]
    results = []
    for name in ("train", "val", "test", "all"):
        rows = manifest if name == "all" else manifest[manifest.folder == name]
        if rows.empty:
            continue
        counts = {"folder": name, "images": len(rows), "patients": dataset.count_patients(rows)}
        for etiology in etiologies:
            counts[COLUMN_BY_ETIOLOGY[etiology]] = int((rows.kind == etiology).sum())
        results.append(counts)
    return results


def count_duplicates(dataset: Dataset) -> dict[str, int]:
    """Count the groups of byte-identical files, and those that span the test boundary, patients or labels."""
    checksums = dataset.manifest.sha256
    return {
        "distinct_images": checksums.nunique(),
        **_count_groups(dataset.manifest, checksums),
        "redundant_copies_in_test": int(checksums[dataset.manifest.folder == "test"].duplicated().sum()),
    }


def count_near_duplicates(dataset: Dataset) -> dict[str, int | None]:
    """Count the groups of near-duplicates, identical files included. The counts are None for recorded data."""
    manifest = dataset.manifest
    if dataset.is_recorded:
        return {f"near_{name}": None for name in _count_groups(manifest, manifest.sha256)}
    counts = _count_groups(manifest, pd.Series(dataset.near_duplicate_groups))
    return {f"near_{name}": count for name, count in counts.items()}


def _count_groups(manifest: pd.DataFrame, group_keys: pd.Series) -> dict[str, int]:
    manifest = manifest.assign(in_test=manifest.folder == "test")
    duplicates = manifest[group_keys.duplicated(keep=False)].groupby(group_keys)
    return {
        "duplicate_groups": duplicates.ngroups,
        "duplicate_groups_across_test": int((duplicates.in_test.nunique() > 1).sum()),
        "duplicate_groups_across_patients": int((duplicates.patient.nunique() > 1).sum()),
        "duplicate_groups_across_labels": int((duplicates.label.nunique() > 1).sum()),
    }


def measure_leakage(
    dataset: Dataset, seeds: range = range(10), *, near_duplicates: bool = False
) -> list[dict[str, Any]]:
    """Measure the overlap between the training and test sets of each split that `dataset` supports.

    Args:
        dataset: The dataset to split.
        seeds: The seeds to average over.
        near_duplicates: Whether to add `near_duplicate`, the fraction of test images that have a near-duplicate in
            the training set. This decodes the images.

    Returns:
        One row per split, with `split`, `test_images`, and the fractions of test images whose patient
        (`same_patient`, None if unknown) or identical file (`same_file`) is also in the training set.
    """
    manifest = dataset.manifest
    results = []
    for name in available_splits(dataset):
        try:
            pairs = _list_train_test_pairs(dataset, name, seeds)
        except InputError:  # the dataset is too small for this split
            continue
        row = {
            "split": name,
            "test_images": round(np.mean([len(test) for _, test in pairs])),
            "same_patient": _get_conclusive_overlap(dataset, _compute_mean_overlap(pairs, manifest.patient)),
            "same_file": _compute_mean_overlap(pairs, manifest.sha256),
        }
        if near_duplicates:
            row["near_duplicate"] = _compute_mean_overlap(pairs, pd.Series(dataset.near_duplicate_groups))
        results.append(row)
    return results


def _list_train_test_pairs(dataset: Dataset, split_name: str, seeds: range) -> list[tuple[np.ndarray, np.ndarray]]:
    if split_name == "official":  # use the predefined split, because `make_split` removes its overlap
        in_test = dataset.manifest.folder == "test"
        return [(np.flatnonzero(~in_test), np.flatnonzero(in_test))]
    splits = [make_split(dataset, split_name, seed) for seed in seeds]
    return [(split.train, split.test) for split in splits]


def _compute_mean_overlap(pairs: list[tuple[np.ndarray, np.ndarray]], keys: pd.Series) -> float:
    return float(np.mean([keys[test].isin(keys[train]).mean() for train, test in pairs]))


def _get_conclusive_overlap(dataset: Dataset, patient_overlap: float) -> float | None:
    """Return `patient_overlap`, or None if it is zero while some images have no patient id."""
    if patient_overlap == 0 and not dataset.has_patient_id.all():
        return None
    return patient_overlap


def extract_header_features(manifest: pd.DataFrame) -> pd.DataFrame:
    """Return the features that need no pixel data: `width`, `height`, `aspect` and `colour` (0 or 1)."""
    is_color = manifest["mode"].isin(COLOR_MODES)
    return manifest[["width", "height"]].assign(aspect=manifest.width / manifest.height, colour=is_color.astype(int))


def predict_from_headers(dataset: Dataset) -> np.ndarray | None:
    """Predict pneumonia from the header features with a logistic regression, cross-validated by patient.

    Returns:
        The out-of-fold probabilities, of shape (image_count,), or None if a class has under 10 patient groups.
    """
    manifest = dataset.manifest
    if manifest.groupby("label").group.nunique().min() < MIN_GROUPS_PER_CLASS:
        return None
    features = extract_header_features(manifest)
    if (features.nunique() == 1).all():  # with constant features, the folds' class priors would look like a signal
        return np.full(len(manifest), manifest.label.mean())
    model = make_pipeline(StandardScaler(), LogisticRegression())
    probabilities = cross_val_predict(
        model, features, manifest.label, groups=manifest.group, cv=GroupKFold(5), method="predict_proba"
    )
    return probabilities[:, 1]


def measure_shortcuts(dataset: Dataset) -> dict[str, float]:
    """Measure how well file metadata predicts the label.

    Returns:
        The AUC of each header feature and of `file_size`, in the direction that gives at least 0.5. The AUC of
        `predict_from_headers` is under `size_and_colour`, if the dataset is large enough.
    """
    manifest = dataset.manifest
    features = extract_header_features(manifest).assign(file_size=manifest.bytes)
    aucs = {name: 0.5 + abs(float(roc_auc_score(manifest.label, values)) - 0.5) for name, values in features.items()}
    probabilities = predict_from_headers(dataset)
    if probabilities is not None:
        aucs["size_and_colour"] = float(roc_auc_score(manifest.label, probabilities))
    return aucs


def audit_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return all counts and measurements of this module as a JSON-serializable dictionary."""
    manifest = dataset.manifest
    in_test = manifest.folder == "test"
    shared_patients = set(manifest.patient[in_test]) & set(manifest.patient[~in_test])
    return {
        "images": len(manifest),
        "normal": int((manifest.label == 0).sum()),
        "pneumonia": int(manifest.label.sum()),
        "patients": dataset.count_patients(manifest),
        "patients_in_test": dataset.count_patients(manifest[in_test]),
        "patients_across_test": _get_conclusive_overlap(dataset, len(shared_patients)),
        "images_without_patient": int((~dataset.has_patient_id).sum()),
        **count_duplicates(dataset),
        **count_near_duplicates(dataset),
        "colour_images": int(extract_header_features(manifest).colour.sum()),
        "resized": dataset.is_resized,
        "folders": count_images(dataset),
        "leakage": measure_leakage(dataset, near_duplicates=not dataset.is_recorded),
        "shortcut_auc": measure_shortcuts(dataset),
    }


def format_audit(audit: dict[str, Any]) -> str:
    """Format the result of `audit_dataset` as plain text."""
    lines = []
    for name, value in audit.items():
        if not isinstance(value, list | dict):
            lines.append(f"{name.replace('_', ' '):39}{'unknown' if value is None else value}")
    rows_by_title = {
        "Counts by predefined split": audit["folders"],
        "Fraction of test images whose patient, identical file or near-duplicate is in the training set": audit[
            "leakage"
        ],
        "AUC from file metadata alone (0.5 is chance)": [audit["shortcut_auc"]],
    }
    for title, rows in rows_by_title.items():
        if rows:
            table = pd.DataFrame(rows).fillna(np.nan)
            lines += ["", title, table.to_string(index=False, float_format="{:.3f}".format, na_rep="unknown")]
    return "\n".join(lines)
