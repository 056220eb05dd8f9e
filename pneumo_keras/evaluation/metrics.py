"""Metrics of a prediction table, computed by scikit-learn. Pneumonia is the positive class."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from sklearn import metrics

from pneumo_keras.messages import InputError

CALIBRATION_BINS = 10
HEADLINE_METRICS = ("accuracy", "sensitivity", "specificity", "auc")


def assign_calibration_bins(probability: pd.Series) -> np.ndarray:
    """Return the index of each probability's bin, among `CALIBRATION_BINS` of equal width."""
    return np.minimum(probability.to_numpy() * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)


def compute_calibration_error(label: pd.Series, probability: pd.Series) -> float:
    """Return the expected calibration error: the mean gap between predicted and observed rates over the bins."""
    gap_sums = np.bincount(assign_calibration_bins(probability), probability - label)
    return float(np.abs(gap_sums).sum() / len(label))


CONFUSION_MATRIX_METRICS: dict[str, Callable[..., float]] = {
    "accuracy": metrics.accuracy_score,
    "sensitivity": partial(metrics.recall_score, zero_division=np.nan),
    "specificity": partial(metrics.recall_score, pos_label=0, zero_division=np.nan),
    "precision": partial(metrics.precision_score, zero_division=0),
    "precision_normal": partial(metrics.precision_score, pos_label=0, zero_division=0),
    "f1": partial(metrics.f1_score, zero_division=0),
    "f1_normal": partial(metrics.f1_score, pos_label=0, zero_division=0),
    "precision_macro": partial(metrics.precision_score, average="macro", labels=[0, 1], zero_division=0),
    "f1_macro": partial(metrics.f1_score, average="macro", labels=[0, 1], zero_division=0),
    "balanced_accuracy": metrics.balanced_accuracy_score,
    "mcc": metrics.matthews_corrcoef,
    "kappa": metrics.cohen_kappa_score,
    "errors": lambda label, prediction: (label != prediction).sum(),
    "true_positives": lambda label, prediction: (label * prediction).sum(),
    "false_negatives": lambda label, prediction: (label * (1 - prediction)).sum(),
}
PROBABILITY_METRICS: dict[str, Callable[..., float]] = {
    "auc": metrics.roc_auc_score,
    "pr_auc": metrics.average_precision_score,
    "brier": metrics.brier_score_loss,
    "calibration_error": compute_calibration_error,
}
ALL_METRICS = (*CONFUSION_MATRIX_METRICS, *PROBABILITY_METRICS)
COUNT_METRICS = ("errors", "true_positives", "false_negatives")
BOUNDED_METRICS = tuple(metric for metric in ALL_METRICS if metric not in COUNT_METRICS)


def get_metric_range(metric: str) -> tuple[float, float]:
    """Return the minimum and maximum of `metric`, which must be one of `BOUNDED_METRICS`."""
    if metric not in BOUNDED_METRICS:
        raise ValueError(f"An interval needs one of the metrics {', '.join(BOUNDED_METRICS)}, not '{metric}'.")
    return (-1.0, 1.0) if metric in ("mcc", "kappa") else (0.0, 1.0)


def score(predictions: pd.DataFrame, metric: str) -> float:
    """Return one metric of a prediction table.

    Args:
        predictions: A row per image, with the columns `label`, `probability` and `prediction`.
        metric: A name such as "accuracy", "sensitivity", "specificity" or "auc". `ALL_METRICS` lists them.

    Returns:
        The metric. Sensitivity, specificity and AUC are NaN if the table lacks a class that they need.

    Raises:
        InputError: If `metric` is unknown.
    """
    if metric in CONFUSION_MATRIX_METRICS:
        return float(CONFUSION_MATRIX_METRICS[metric](predictions.label.to_numpy(), predictions.prediction.to_numpy()))
    if metric in PROBABILITY_METRICS:
        return float(PROBABILITY_METRICS[metric](predictions.label, predictions.probability))
    raise InputError(f"metric must be one of {', '.join(ALL_METRICS)}, not {metric!r}.")


def score_groups(predictions: pd.DataFrame, by: str | list[str], *metric_names: str) -> pd.DataFrame:
    """Score each group of rows of a prediction table.

    Args:
        predictions: A prediction table.
        by: The columns to group by, such as `["model", "seed"]`.
        *metric_names: The metrics, as for `score`.

    Returns:
        A row per group, with the columns `by` and a column per metric. Missing values of `by` form a group too.
    """
    columns = [by] if isinstance(by, str) else by
    rows = [
        [*key, *(score(group, name) for name in metric_names)]
        for key, group in predictions.groupby(columns, sort=False, dropna=False)
    ]
    return pd.DataFrame(rows, columns=[*columns, *metric_names])
