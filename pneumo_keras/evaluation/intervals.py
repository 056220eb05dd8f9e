"""95% intervals: the prediction interval over seeds, the patient bootstrap, and paired differences."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from pneumo_keras.evaluation.bootstrap import compute_bootstrap_scores
from pneumo_keras.evaluation.metrics import BOUNDED_METRICS, HEADLINE_METRICS, get_metric_range, score

MIN_SEEDS = 5  # for a prediction interval, and for a verdict
LOWER_QUANTILE, UPPER_QUANTILE = 0.025, 0.975
# Labels for the intervals of the `compute_bootstrap_*` functions, and of `paired_difference`.
BOOTSTRAP_METHOD, SEED_METHOD = "patient bootstrap", "seeds and patients"


class Estimate(NamedTuple):
    """A value and its 95% interval. `low` and `high` are NaN if it has no interval."""

    value: float
    low: float = np.nan
    high: float = np.nan

    def __format__(self, spec: str) -> str:
        spec = spec or ".3f"
        if not self.has_interval:
            return format(self.value, spec)
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"

    def __str__(self) -> str:
        return format(self)

    @property
    def has_interval(self) -> bool:
        """Whether `low` and `high` are numbers."""
        return not np.isnan(self.low)

    @property
    def sign(self) -> int:
        """Of a difference: 1 if its interval is above zero, -1 if below, and 0 if it contains zero or is absent."""
        return int(self.low > 0) - int(self.high < 0)

    @property
    def points(self) -> str:
        """A difference between two rates, in percentage points."""
        text = f"{100 * self.value:+.1f} points"
        if not self.has_interval:
            return text
        return f"{text} ({100 * self.low:+.1f} to {100 * self.high:+.1f})"

    def clip(self, minimum: float, maximum: float) -> "Estimate":
        """Return the estimate with its interval limited to the range from `minimum` to `maximum`."""
        low, high = np.clip([self.low, self.high], minimum, maximum).tolist()
        return Estimate(self.value, low, high)


def score_seeds(predictions: pd.DataFrame, metric: str) -> np.ndarray:
    """Return `metric` for each seed in `predictions`, in ascending order of seed."""
    return np.array([score(run, metric) for run in _split_runs(predictions)])


def count_test_images(predictions: pd.DataFrame) -> int:
    """Return the number of images per seed in `predictions`, or the smallest number if the seeds differ."""
    return int(predictions.groupby("seed").size().min())


def compute_prediction_interval(seed_values: ArrayLike, image_count: int) -> Estimate:
    """Return the mean of `seed_values` and the unclipped 95% prediction interval for one more seed.

    The interval is mean ± t(n - 1) * s * sqrt(1 + 1/n), with s at least 1 / `image_count`. Fewer than `MIN_SEEDS`
    values give no interval.
    """
    values = np.asarray(seed_values, float)
    mean, seed_count = float(values.mean()), len(values)
    if seed_count < MIN_SEEDS:
        return Estimate(mean)
    deviation = _compute_seed_deviation(values, image_count)
    half_width = float(stats.t.ppf(UPPER_QUANTILE, seed_count - 1) * deviation * np.sqrt(1 + 1 / seed_count))
    return Estimate(mean, mean - half_width, mean + half_width)


def compute_prediction_intervals(
    predictions: pd.DataFrame, metrics: Sequence[str] = BOUNDED_METRICS
) -> dict[str, Estimate]:
    """Return each metric's mean over seeds and its prediction interval, clipped to the metric's range.

    `predictions` holds one model's rows for one split and subset. Fewer than `MIN_SEEDS` seeds give no interval.
    """
    image_count = count_test_images(predictions)
    estimates = {}
    for metric in metrics:
        estimate = compute_prediction_interval(score_seeds(predictions, metric), image_count)
        estimates[metric] = estimate.clip(*get_metric_range(metric))
    return estimates


def interval_table(predictions: pd.DataFrame, by: list[str], metrics: Sequence[str] = HEADLINE_METRICS) -> pd.DataFrame:
    """Summarize the seeds of each group of rows of a prediction table.

    Args:
        predictions: A prediction table.
        by: The columns to group by, such as `["model", "split"]`.
        metrics: The metrics, as for `score`. Counts such as "errors" are not supported.

    Returns:
        A row per group, with the columns `by`, the number of `seeds`, and an `Estimate` per metric: the mean of the
        seeds and, from five seeds, the 95% prediction interval for one more.
    """
    groups = predictions.groupby(by, sort=False)
    summaries = []
    for group_values, rows in groups:
        summary = dict(zip(by, group_values, strict=True)) | {"seeds": rows.seed.nunique()}
        summaries.append(summary | compute_prediction_intervals(rows, metrics))
    return pd.DataFrame(summaries)


def compute_selection_interval(repeat_values: ArrayLike) -> Estimate:
    """Return the mean and central 95% of a selection's `repeat_values`, widened to observed values.

    Fewer than `MIN_SEEDS` values give no interval.
    """
    values = np.asarray(repeat_values, float)
    if len(values) < MIN_SEEDS:
        return Estimate(float(values.mean()))
    low = np.quantile(values, LOWER_QUANTILE, method="lower")
    high = np.quantile(values, UPPER_QUANTILE, method="higher")
    return Estimate(float(values.mean()), float(low), float(high))


def compute_percentile_interval(value: float, bootstrap_values: ArrayLike) -> Estimate:
    """Return `value` with the central 95% of `bootstrap_values`, extended to contain `value`."""
    low, high = np.quantile(np.asarray(bootstrap_values), [LOWER_QUANTILE, UPPER_QUANTILE])
    return Estimate(float(value), float(np.fmin(low, value)), float(np.fmax(high, value)))


def compute_bootstrap_intervals(
    predictions: pd.DataFrame, metrics: Sequence[str] = BOUNDED_METRICS
) -> dict[str, Estimate]:
    """Return each metric with its patient bootstrap interval, which excludes seed variance.

    The trained model is held fixed. If `predictions` has several seeds, all are held fixed and their mean is scored.

    Args:
        predictions: One model's prediction table for one split and subset.
        metrics: The metrics, as for `score`. Counts such as "errors" are not supported.

    Returns:
        An `Estimate` per metric.
    """
    bootstrap_scores = _average_bootstrap_scores(_split_runs(predictions))
    return {
        metric: compute_percentile_interval(score_seeds(predictions, metric).mean(), bootstrap_scores[metric])
        for metric in metrics
    }


def compute_bootstrap_difference(first: pd.DataFrame, second: pd.DataFrame, metric: str) -> Estimate:
    """Return `first`'s mean `metric` minus `second`'s, with its patient bootstrap interval.

    The trained models are held fixed, so the interval excludes seed variance. Use `paired_difference` for recipes.
    Runs are paired by seed if both tables have the same seeds. Otherwise all runs need the same images.

    Args:
        first: A prediction table for one split and subset.
        second: The prediction table to subtract.
        metric: The metric, as for `score`.

    Raises:
        ValueError: If paired runs have different images or labels.
    """
    first_runs, second_runs = _split_runs(first), _split_runs(second)
    if set(first.seed) == set(second.seed):
        second_runs = [_align_patients(run, reference) for run, reference in zip(second_runs, first_runs, strict=True)]
    else:
        second_runs = [_align_patients(run, first_runs[0]) for run in second_runs]
        first_runs = [_align_patients(run, first_runs[0]) for run in first_runs]
    difference = score_seeds(first, metric).mean() - score_seeds(second, metric).mean()
    bootstrap_differences = _average_bootstrap_scores(first_runs) - _average_bootstrap_scores(second_runs)
    return compute_percentile_interval(difference, bootstrap_differences[metric])


def paired_difference(first: pd.DataFrame, second: pd.DataFrame, metric: str) -> Estimate:
    """Return the recipe `first`'s mean `metric` minus `second`'s, with a 95% interval over seeds and patients.

    If either table has a single seed, its seed variance is unknown: the result has no interval, and its `sign` is 0.
    Runs are paired by seed if both tables have the same seeds. Otherwise all runs need the same images.

    Args:
        first: A prediction table for one split and subset.
        second: The prediction table to subtract.
        metric: The metric, as for `score`.

    Raises:
        ValueError: If paired runs have different images or labels.
    """
    bootstrap = compute_bootstrap_difference(first, second, metric)
    first_values, second_values = score_seeds(first, metric), score_seeds(second, metric)
    seed_count = min(len(first_values), len(second_values))
    if seed_count == 1:
        return Estimate(bootstrap.value)

    is_paired = set(first.seed) == set(second.seed)
    samples = [first_values - second_values] if is_paired else [first_values, second_values]
    image_count = count_test_images(first)
    variance = sum(_compute_seed_deviation(values, image_count) ** 2 / len(values) for values in samples)
    seed_half_width = stats.t.ppf(UPPER_QUANTILE, seed_count - 1) * np.sqrt(variance)
    low = bootstrap.value - np.hypot(seed_half_width, bootstrap.value - bootstrap.low)
    high = bootstrap.value + np.hypot(seed_half_width, bootstrap.high - bootstrap.value)
    minimum, maximum = get_metric_range(metric)
    return Estimate(bootstrap.value, low, high).clip(minimum - maximum, maximum - minimum)


def _split_runs(predictions: pd.DataFrame) -> list[pd.DataFrame]:
    return [run for _, run in predictions.groupby("seed")]


def _compute_seed_deviation(values: np.ndarray, image_count: int) -> float:
    """Return the sample standard deviation, at least 1 / `image_count` because discrete scores can tie by chance."""
    return max(float(values.std(ddof=1)), 1 / image_count)


def _average_bootstrap_scores(runs: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(map(compute_bootstrap_scores, runs)).groupby(level=0).mean()


def _align_patients(run: pd.DataFrame, reference: pd.DataFrame) -> pd.DataFrame:
    """Return `run` with the patient ids of `reference`, so that both get the same bootstrap resamples."""
    if sorted(run.image) != sorted(reference.image) or not run.image.is_unique:
        raise ValueError(
            f"A paired difference needs one prediction from each run for the same images, which seeds "
            f"{reference.seed.iloc[0]} and {run.seed.iloc[0]} do not have. Select the seeds that both models have."
        )
    reference = reference.set_index("image")
    mismatches = run.image[run.label != run.image.map(reference.label)]
    if len(mismatches):
        raise ValueError(f"The runs disagree on the labels of {len(mismatches)} images, such as {mismatches.iloc[0]}.")
    return run.assign(patient=run.image.map(reference.patient))
