"""`pneumo evaluate`: compute a bundle's metrics on labelled images, without TensorFlow."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.bundles.scoring import score_dataset
from pneumo_keras.data import CLASSES, Dataset
from pneumo_keras.data.directories import parse_split_name
from pneumo_keras.data.label_tables import parse_table_options
from pneumo_keras.data.sources import open_dataset
from pneumo_keras.evaluation import Estimate, compute_bootstrap_difference, compute_bootstrap_intervals, plots
from pneumo_keras.evaluation.intervals import BOOTSTRAP_METHOD
from pneumo_keras.evaluation.metrics import HEADLINE_METRICS, score
from pneumo_keras.evaluation.subgroups import score_subgroups, select_subgroup_columns
from pneumo_keras.evaluation.thresholds import build_threshold_table, compute_predictive_values
from pneumo_keras.messages import InputError
from pneumo_keras.reporting.page import convert_markdown_to_html, render_page
from pneumo_keras.reporting.provenance import describe_dataset, format_dataset_name
from pneumo_keras.reporting.tables import build_metric_table
from pneumo_keras.reporting.templating import render_template
from pneumo_keras.storage.csv_io import write_csv
from pneumo_keras.storage.hashing import compute_hash
from pneumo_keras.storage.output_directory import (
    PRIVACY_NOTICE,
    create_staging_directory,
    mark_private,
    publish_output,
    validate_output_directory,
)
from pneumo_keras.storage.output_metadata import EVALUATION, write_metadata

METRICS = (
    *HEADLINE_METRICS,
    "precision",
    "precision_normal",
    "f1",
    "balanced_accuracy",
    "mcc",
    "brier",
    "calibration_error",
)
INTERVAL_NOTE = "Intervals are 95% patient bootstrap intervals for this fixed model. They exclude seed variance."


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. Printing it shows the conclusion, the notes and the metrics.

    Attributes:
        summary: The contents of `metrics.json`, which `--json` prints.
        predictions: One row per image.
        metrics: Each metric's value and 95% patient bootstrap interval.
        subgroups: One row of metrics per subgroup.
        directory: The directory that the report was written to, or None.
    """

    summary: dict[str, Any]
    predictions: pd.DataFrame
    metrics: dict[str, Estimate]
    subgroups: pd.DataFrame
    directory: Path | None = None

    def __str__(self) -> str:
        metric_lines = [f"{name:18} {estimate}" for name, estimate in self.metrics.items()]
        rejection_lines = [f"{row['images']:,} rejected: {row['message']}" for row in self.summary["rejections"]]
        notes = [*self.summary["notes"], *rejection_lines]
        return "\n".join([self.summary["conclusion"], "", *notes, "", *metric_lines, INTERVAL_NOTE])

    def to_html(self, file_names: Sequence[str] = ()) -> str:
        """Return the report as a self-contained HTML page, whose footer links to `file_names`."""
        figures = {
            "confusion.png": plots.confusion_matrices({"All images": self.predictions}).to_png(),
            "curves.png": plots.score_curves(self.predictions).to_png(),
        }
        markdown = render_template(
            "evaluation.md.j2",
            summary=self.summary,
            privacy_notice=PRIVACY_NOTICE,
            interval_note=INTERVAL_NOTE,
            metric_table=build_metric_table(self.metrics, "value (95% interval)"),
            rejected_count=int(self.predictions.out_of_scope.sum()),
            rejection_table=_build_rejection_table(self.predictions),
            threshold_table=pd.DataFrame(self.summary["thresholds"], dtype=float),
            subgroup_table=self.subgroups.rename(columns={"column": "subgroups by", "value": "subgroup"}),
        )
        body = convert_markdown_to_html(markdown)
        return render_page(f"Evaluation of {self.summary['model']}", body, figures=figures, file_names=file_names)


def evaluate(
    data: str | Path | None,
    model: str | Path | None = None,
    out: str | Path | None = None,
    *,
    columns: Mapping[str, Any] | None = None,
    by: Sequence[str] = (),
    subset: str | None = None,
    threshold: float | None = None,
    prevalence: float | None = None,
    **table_options: Any,
) -> Evaluation:
    """Compute a bundle's metrics on labelled images, including those that are out of scope.

    Args:
        data: A directory, archive or label table, "demo" for synthetic images, or None for the default dataset.
        model: A bundle's directory. The default is the shipped model.
        out: The output directory for the report and its tables. With None, nothing is written.
        columns: The label table's column name for each role, as in `load_dataset`.
        by: Additional label table columns that define subgroups.
        subset: The only subset to score, such as "test".
        threshold: A decision threshold that overrides the bundle's.
        prevalence: The prevalence of pneumonia for the predictive values. The default is that of the scored images.
        **table_options: Further options for reading a label table, as in `load_dataset`.

    Returns:
        The metrics, the predictions and the subgroup table.

    Raises:
        InputError: If an argument is invalid, an image is unreadable, or `out` is neither empty nor an evaluation.
    """
    bundle = Bundle(model, threshold)
    if prevalence is not None and not 0 < prevalence < 1:
        raise InputError(f"prevalence must be between 0 and 1, such as 0.05 for 5%, not {prevalence}.")
    output_directory = None if out is None else Path(out).expanduser().resolve()
    if output_directory:
        validate_output_directory(output_directory, EVALUATION)
    dataset = open_dataset(data, parse_table_options(columns, **table_options))
    if subset:
        dataset = _select_subset(dataset, subset)
    subgroup_columns = select_subgroup_columns(dataset.manifest, [by] if isinstance(by, str) else by)

    predictions = score_dataset(bundle, dataset)
    effective_prevalence = prevalence or float(predictions.label.mean())
    metrics = compute_bootstrap_intervals(predictions, METRICS)
    metrics |= compute_predictive_values(predictions, effective_prevalence)
    threshold_table = build_threshold_table(predictions, bundle.threshold, effective_prevalence)
    subgroup_columns["folder"] = dataset.manifest.folder
    subgroup_columns["seen in training"] = predictions.in_training.map({0: "no", 1: "yes"})
    subgroups, skipped_columns = score_subgroups(predictions, subgroup_columns)

    summary = {
        "format": EVALUATION.format,
        "kind": "demo" if dataset.is_demo else bundle.run_type,
        "work": {
            "model": compute_hash(bundle.metadata["sha256"], bundle.threshold),
            "data": dataset.fingerprint,
            "prevalence": prevalence,
        },
        "model": bundle.name,
        "data": format_dataset_name(describe_dataset(dataset)),
        "conclusion": format_conclusion(predictions, metrics),
        "threshold": bundle.threshold,
        "images": len(predictions),
        "patients": dataset.count_patients(dataset.manifest),
        "prevalence": effective_prevalence,
        **{name: None if np.isnan(estimate.value) else estimate.value for name, estimate in metrics.items()},
        "out_of_scope": predictions.out_of_scope.mean(),
        "rejections": _count_rejections(bundle, predictions),
        "in_training": int(predictions.in_training.sum()),
        "intervals": {name: (estimate.low, estimate.high) for name, estimate in metrics.items()},
        "interval_method": BOOTSTRAP_METHOD,
        "subgroups": [_serialize_subgroup(row) for row in subgroups.to_dict("records")],
        "thresholds": threshold_table.replace(np.nan, None).to_dict("records"),
        "notes": _build_notes(bundle, dataset, predictions, skipped_columns, subset, effective_prevalence),
    }
    evaluation = Evaluation(summary, predictions, metrics, subgroups)
    if output_directory:
        evaluation = replace(evaluation, directory=_write_evaluation(evaluation, output_directory))
    return evaluation


def _write_evaluation(evaluation: Evaluation, output_directory: Path) -> Path:
    """Write the report and its tables, and return the directory that they were written to."""
    with create_staging_directory(output_directory) as staging_directory:
        write_csv(evaluation.predictions, staging_directory / "predictions.csv")
        mark_private(staging_directory)
        page = evaluation.to_html(["predictions.csv", EVALUATION.metadata_file])
        (staging_directory / "report.html").write_text(page, encoding="utf-8")
        write_metadata(staging_directory, EVALUATION, evaluation.summary)
        return publish_output(staging_directory, output_directory, EVALUATION)


def _count_rejections(bundle: Bundle, predictions: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the image count and the message of each rejection reason, the most frequent first."""
    counts = Counter(filter(None, predictions.rejection_reason))
    return [
        {"reason": reason, "images": count, "message": bundle.describe_rejection(reason)}
        for reason, count in counts.most_common()
    ]


def _build_rejection_table(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return the image count and the accuracy of the accepted and of the rejected images."""
    rows = [
        ["rejected" if is_rejected else "accepted", len(group), score(group, "accuracy")]
        for is_rejected, group in predictions.groupby("out_of_scope")
    ]
    return pd.DataFrame(rows, columns=["group", "images", "accuracy"])


def _select_subset(dataset: Dataset, name: str) -> Dataset:
    subset_names = dataset.manifest.folder
    is_selected = (subset_names == parse_split_name(name)) & (subset_names != "")
    if not is_selected.any():
        available = ", ".join(sorted(set(subset_names))) or "none"
        raise InputError(f"The dataset has no subset '{name}'. Available subsets: {available}.")
    selected = dataset.subset(np.flatnonzero(is_selected))
    if selected.manifest.label.nunique() < 2:
        raise InputError(f"The subset '{name}' has only one class, but evaluation needs both.")
    return selected


def format_conclusion(predictions: pd.DataFrame, metrics: Mapping[str, Estimate]) -> str:
    """Describe how the model compares with a baseline that always predicts the majority class."""
    majority_class = int(predictions.label.mean() >= 0.5)
    baseline = predictions.assign(probability=float(majority_class), prediction=majority_class)
    baseline_accuracy = (predictions.label == majority_class).mean()
    difference = compute_bootstrap_difference(predictions, baseline, "accuracy")
    comparison = {1: "better than", -1: "worse than", 0: "not significantly better than"}[difference.sign]
    sentences = [
        f'On these images the model is {comparison} always predicting "{CLASSES[majority_class]}": its accuracy is '
        f"{metrics['accuracy'].value:.1%}, against {baseline_accuracy:.1%}.",
        f"It detects {metrics['sensitivity'].value:.1%} of the pneumonia images, and misclassifies "
        f"{1 - metrics['specificity'].value:.1%} of the normal images as pneumonia.",
    ]
    if metrics["auc"].low <= 0.5:
        sentences.append("Its AUC is not significantly above chance.")
    elif difference.sign < 1:
        sentences.append("Its AUC is above chance, so another threshold may perform better.")
    if predictions.in_training.any():
        sentences.append("Some of these images were in its training data, so the metrics are optimistically biased.")
    return " ".join(sentences)


def _build_notes(
    bundle: Bundle,
    dataset: Dataset,
    predictions: pd.DataFrame,
    skipped_columns: list[str],
    subset: str | None,
    prevalence: float,
) -> list[str]:
    """Return the sentences that describe the evaluated data and qualify the metrics."""
    notes = []
    if caveat := bundle.metadata["caveat"]:
        notes.append(f"About this model: {caveat}.")
    if dataset.is_demo:
        notes.append("Demo run on synthetic images.")
    if dataset.label_selection:
        notes.append(f"{dataset.label_selection}.")

    sample_description = f"{len(predictions):,} images"
    if patient_count := dataset.count_patients(dataset.manifest):
        sample_description += f" of {patient_count:,} known patients"
    if subset:
        sample_description += f" in the {parse_split_name(subset)} subset"
    notes += [
        f"{sample_description}, {predictions.label.mean():.1%} with pneumonia, "
        f"scored by {bundle.name} at a threshold of {bundle.threshold:.3f}.",
        f"{predictions.out_of_scope.mean():.1%} of the images are out of scope: "
        "predict rejects them, but these metrics include them.",
        f"The predictive values (PPV and NPV) are for a prevalence of {100 * prevalence:.3g}%.",
    ]

    if leaked_count := predictions.in_training.sum():
        notes.append(
            f"{leaked_count:,} of the images were in the model's training set or validation set, "
            "so the metrics are optimistically biased."
        )
    if missing_id_count := (~dataset.has_patient_id).sum():
        notes.append(
            f"{missing_id_count:,} images have no patient id and count as one patient each, "
            "which may make the intervals too narrow."
        )
    if skipped_columns:
        notes.append(
            f"No subgroups by {', '.join(skipped_columns)}: too many distinct values, or too few patients per value."
        )
    return notes


def _serialize_subgroup(row: dict[str, Any]) -> dict[str, Any]:
    """Convert a subgroup's row for JSON: each metric becomes a number, or None if undefined, plus an interval."""
    values: dict[str, float | None] = dict.fromkeys(HEADLINE_METRICS)
    intervals = {}
    for name in HEADLINE_METRICS:
        if isinstance(row[name], Estimate):
            values[name] = row[name].value
            intervals[name] = (row[name].low, row[name].high)
    return {**row, **values, "intervals": intervals}
