"""Metrics at other decision thresholds, and predictive values at another prevalence."""

import pandas as pd

from pneumo_keras.evaluation import Estimate, score
from pneumo_keras.evaluation.bootstrap import compute_bootstrap_scores
from pneumo_keras.evaluation.intervals import compute_percentile_interval

THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


def compute_predictive_values(predictions: pd.DataFrame, prevalence: float) -> dict[str, Estimate]:
    """Return the positive and negative predictive values (`ppv`, `npv`) at `prevalence`, with bootstrap intervals.

    Sensitivity and specificity are assumed not to depend on prevalence. A value is NaN if its class is never predicted.
    """
    values = _apply_bayes_rule(pd.DataFrame([_compute_rates(predictions)]), prevalence).iloc[0]
    bootstrap_values = _apply_bayes_rule(compute_bootstrap_scores(predictions), prevalence)
    return {name: compute_percentile_interval(values[name], bootstrap_values[name]) for name in values.index}


def build_threshold_table(predictions: pd.DataFrame, current_threshold: float, prevalence: float) -> pd.DataFrame:
    """Return accuracy, sensitivity, specificity, `ppv` and `npv` at each of `THRESHOLDS` and `current_threshold`."""
    rows = []
    for threshold in sorted({*THRESHOLDS, current_threshold}):
        thresholded = predictions.assign(prediction=(predictions.probability >= threshold).astype(int))
        rows.append({"threshold": threshold, **_compute_rates(thresholded)})
    table = pd.DataFrame(rows)
    return table.join(_apply_bayes_rule(table, prevalence))


def _compute_rates(predictions: pd.DataFrame) -> dict[str, float]:
    return {metric: score(predictions, metric) for metric in ("accuracy", "sensitivity", "specificity")}


def _apply_bayes_rule(rates: pd.DataFrame, prevalence: float) -> pd.DataFrame:
    """Return `ppv` and `npv` for each row's sensitivity and specificity."""
    true_positives = prevalence * rates.sensitivity
    false_negatives = prevalence * (1 - rates.sensitivity)
    true_negatives = (1 - prevalence) * rates.specificity
    false_positives = (1 - prevalence) * (1 - rates.specificity)
    ppv = true_positives / (true_positives + false_positives)
    npv = true_negatives / (true_negatives + false_negatives)
    return pd.DataFrame({"ppv": ppv, "npv": npv})
