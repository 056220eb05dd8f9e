"""Metrics by sex, age, view and similar columns, in subgroups that are too large to identify a patient."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from pneumo_keras.data.column_roles import normalize_column_name
from pneumo_keras.data.manifest import EXTRA_COLUMN_PREFIX
from pneumo_keras.evaluation import HEADLINE_METRICS, compute_bootstrap_intervals
from pneumo_keras.messages import InputError

# An allowlist, because no denylist of identifying column names could be complete.
ALLOWED_COLUMN_PATTERN = re.compile(
    "(patients?)?(sex|gender|age(group|band|in)?(years?|yrs?|y|months?|days?)?)|view(position)?|projection|appa"
    "|frontallateral|site|hospital|cent(re|er)|institution|ward|department|scanner|manufacturer|device|modality"
)
MAX_CATEGORY_COUNT = 12
MIN_NUMERIC_FRACTION = 0.9  # of a column's non-empty values, for it to be binned
MIN_PATIENT_COUNT = 5
POOLED_SUBGROUP = "(small groups)"
MISSING_SUBGROUP = "(not given)"


def select_subgroup_columns(manifest: pd.DataFrame, requested_names: Sequence[str]) -> dict[str, pd.Series]:
    """Return the label table's extra columns that are on the allowlist or in `requested_names`."""
    extra_columns = {
        name.removeprefix(EXTRA_COLUMN_PREFIX): manifest[name]
        for name in manifest
        if name.startswith(EXTRA_COLUMN_PREFIX)
    }
    available = set(map(normalize_column_name, extra_columns))
    for name in requested_names:
        if normalize_column_name(name) not in available:
            choices = ", ".join(extra_columns) or "none"
            raise InputError(f"--by must name an extra column of the label table ({choices}), not '{name}'.")
    requested = set(map(normalize_column_name, requested_names))
    return {
        name: values
        for name, values in extra_columns.items()
        if ALLOWED_COLUMN_PATTERN.fullmatch(normalize_column_name(name)) or normalize_column_name(name) in requested
    }


def score_subgroups(predictions: pd.DataFrame, columns: Mapping[str, pd.Series]) -> tuple[pd.DataFrame, list[str]]:
    """Return a table with one row per subgroup, and the columns whose values are too many or too rare to group by."""
    rows = []
    skipped_columns = []
    for name, values in columns.items():
        subgroups = _assign_subgroups(values, predictions.patient)
        if subgroups.nunique() < 2:
            if values.nunique() > 1:
                skipped_columns.append(name)
            continue
        for value, subgroup in predictions.loc[subgroups.index].groupby(subgroups, sort=False):
            rows.append({"column": name, "value": value, **_score_subgroup(subgroup)})
    return pd.DataFrame(rows), skipped_columns


def _score_subgroup(predictions: pd.DataFrame) -> dict[str, object]:
    """Return a subgroup's size and metrics. A metric is NaN if it needs a class that the subgroup lacks."""
    has_positives = (predictions.label == 1).any()
    has_negatives = (predictions.label == 0).any()
    defined_metrics = ["accuracy"]
    if has_positives:
        defined_metrics.append("sensitivity")
    if has_negatives:
        defined_metrics.append("specificity")
    if has_positives and has_negatives:
        defined_metrics.append("auc")
    return {
        "images": len(predictions),
        "out_of_scope": predictions.out_of_scope.mean(),
        **dict.fromkeys(HEADLINE_METRICS, np.nan),
        **compute_bootstrap_intervals(predictions, defined_metrics),
    }


def _assign_subgroups(values: pd.Series, patients: pd.Series) -> pd.Series:
    """Return each image's subgroup name, sorted by value. Images without a large enough subgroup are dropped."""
    values = values.groupby(values.str.casefold()).transform("first")  # merges values that differ only in case
    subgroups = _bin_by_quartile(values) if values.nunique() > MAX_CATEGORY_COUNT else values.sort_values()
    subgroups = subgroups.replace("", MISSING_SUBGROUP)
    subgroups = subgroups.where(_has_enough_patients(subgroups, patients), POOLED_SUBGROUP)
    return subgroups[_has_enough_patients(subgroups, patients)]


def _bin_by_quartile(values: pd.Series) -> pd.Series:
    """Replace each number with its quartile's range, in ascending order. The result is empty for a text column."""
    numbers = pd.to_numeric(values.str.replace(",", "."), errors="coerce").replace([np.inf, -np.inf], np.nan)
    if numbers[values != ""].notna().mean() < MIN_NUMERIC_FRACTION:
        return values[:0]
    quartiles = numbers.groupby(pd.qcut(numbers, 4, duplicates="drop"), observed=True)
    ranges = quartiles.transform("min").map("{:g}".format) + " to " + quartiles.transform("max").map("{:g}".format)
    return ranges.where(numbers.notna(), "")[numbers.sort_values().index]


def _has_enough_patients(subgroups: pd.Series, patients: pd.Series) -> pd.Series:
    """Return a boolean mask of the images whose subgroup has at least `MIN_PATIENT_COUNT` patients."""
    return patients[subgroups.index].groupby(subgroups).transform("nunique") >= MIN_PATIENT_COUNT
