"""Markdown tables with readable column names and numbers. Text from users is always escaped."""

import html
import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import pandas as pd

from pneumo_keras.evaluation.intervals import Estimate
from pneumo_keras.evaluation.metrics import BOUNDED_METRICS, PROBABILITY_METRICS
from pneumo_keras.storage.csv_io import read_csv as read_csv  # the manual documents this import path

COLUMN_NAMES = {
    "auc": "AUC",
    "pr_auc": "Precision-recall AUC",
    "precision_normal": "Precision, normal",
    "precision_macro": "Macro precision",
    "f1_normal": "F1, normal",
    "f1_macro": "Macro F1",
    "mcc": "MCC",
    "brier": "Brier score",
    "ppv": "PPV",
    "npv": "NPV",
    "val_loss": "Validation loss",
    "val_accuracy": "Validation accuracy",
    "val_auc": "Validation AUC",
    "file_bytes": "File size (bytes)",
    "training_seconds": "Training time (s)",
    "latency_ms": "Latency (ms)",
    "sha256": "SHA-256",
}
NUMBER_FORMATS = {
    **dict.fromkeys([*BOUNDED_METRICS, "ppv", "npv", "out_of_scope", "val_accuracy"], ".1%"),
    **dict.fromkeys([*PROBABILITY_METRICS, "mcc", "kappa", "threshold"], ".3f"),
    "latency_ms": ",.1f",
    "training_seconds": ",.0f",
}


def escape_markdown(text: object) -> str:
    """Return `text` on one line, with the characters that have a meaning in Markdown or HTML as entities."""
    line = html.escape(" ".join(str(text).split()), quote=False)
    return re.sub(r"[\\`*_|\[\]$~]", lambda match: f"&#{ord(match[0])};", line)


def format_column_name(column: object) -> str:
    """Return the name under which a page shows `column`, such as "Latency (ms)" for `latency_ms`."""
    if isinstance(column, tuple):
        return ", ".join(format_column_name(level) for level in column if level != "")
    name = COLUMN_NAMES.get(str(column), str(column).replace("_", " "))
    if re.match(r"\w+-|\w{3,}\d", name):  # the name of a model, such as small-cnn or densenet121
        return name
    return name[:1].upper() + name[1:]


def format_value(value: Any, format_spec: str) -> str:
    """Return a cell's value as plain text. `format_spec` applies to floats, and a missing value is left blank."""
    if isinstance(value, Estimate):
        return "" if pd.isna(value.value) else format(value, format_spec)
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {format_value(item, format_spec)}" for key, item in value.items())
    if pd.api.types.is_list_like(value):
        return ", ".join(format_value(item, format_spec) for item in value)
    if pd.isna(value):
        return ""
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{value:,}"
    return format(value, format_spec) if pd.api.types.is_float(value) else str(value)


def format_cells(table: pd.DataFrame, formats: str | Mapping[str, str] = "") -> pd.DataFrame:
    """Return `table` with plain text in each cell. `formats` is a format spec for all floats, or one per column."""
    cells = table.astype(object)
    for index, (column, values) in enumerate(table.items()):
        format_spec = formats if isinstance(formats, str) else formats.get(str(column))
        format_spec = format_spec or NUMBER_FORMATS.get(str(column)) or _select_number_format(values)
        cells.iloc[:, index] = [format_value(value, format_spec) for value in values]
    return cells


def _select_number_format(values: pd.Series) -> str:
    """Return one format spec that suits the magnitude of every float in `values`."""
    magnitudes = [abs(value) for value in values.dropna() if pd.api.types.is_float(value)]
    if not magnitudes:
        return ".3f"
    if all(magnitude % 1 == 0 for magnitude in magnitudes):
        return ",.0f"
    if max(magnitudes) < 0.01:
        return ".2e"
    return ",.1f" if min(magnitudes) >= 10 else ",.3f"


def format_markdown_table(table: pd.DataFrame, formats: str | Mapping[str, str] = "") -> str:
    """Return `table` as Markdown, with the cells of `format_cells` and spaces for the underscores in column names."""
    return _join_cells(table, formats, [str(column).replace("_", " ") for column in table])


def format_readable_table(table: pd.DataFrame, formats: str | Mapping[str, str] = "") -> str:
    """Return `table` as Markdown, with the cells of `format_cells` and the names of `format_column_name`."""
    return _join_cells(table, formats, [format_column_name(column) for column in table])


def _join_cells(table: pd.DataFrame, formats: str | Mapping[str, str], column_names: list[str]) -> str:
    alignments = ["---:" if pd.api.types.is_numeric_dtype(dtype) else "---" for dtype in table.dtypes]
    rows = [column_names, alignments, *format_cells(table, formats).to_numpy().tolist()]
    return "\n".join(f"| {' | '.join(map(escape_markdown, cells))} |" for cells in rows)


def build_metric_table(estimates: Mapping[str, Estimate], value_column: str) -> pd.DataFrame:
    """Return a row for each metric in `estimates`, with its name and its formatted value in `value_column`."""
    rows = [
        [format_column_name(name), format_value(value, NUMBER_FORMATS[name]) or "undefined"]
        for name, value in estimates.items()
    ]
    return pd.DataFrame(rows, columns=["metric", value_column])


def describe_accelerators(models: pd.DataFrame) -> str:
    """Return Markdown for the number of runs on each device, or an empty string if none used an accelerator."""
    devices = models.reindex(columns=["trained_on"]).trained_on.astype(object).fillna("")
    if all("CPU" in device for device in devices if device):
        return ""
    run_counts = devices.replace("", "unrecorded hardware").value_counts(sort=False)
    descriptions = [f"{device} ({count} of {len(models)} runs)" for device, count in run_counts.items()]
    return escape_markdown("; ".join(descriptions))
