"""`pneumo compare`: score external models against the reference results, without images or TensorFlow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from pneumo_keras.data import load_dataset
from pneumo_keras.evaluation import (
    HEADLINE_METRICS,
    Estimate,
    compute_bootstrap_difference,
    compute_bootstrap_intervals,
    paired_difference,
)
from pneumo_keras.evaluation.intervals import BOOTSTRAP_METHOD, SEED_METHOD
from pneumo_keras.evaluation.prediction_files import read_prediction_file
from pneumo_keras.evaluation.predictions import RUN_COLUMNS
from pneumo_keras.messages import InputError, format_items
from pneumo_keras.reporting.model_ranking import format_model_ranking
from pneumo_keras.reporting.page import convert_markdown_to_html, render_page
from pneumo_keras.reporting.tables import build_metric_table
from pneumo_keras.reporting.templating import render_template
from pneumo_keras.storage.csv_io import write_csv
from pneumo_keras.storage.hashing import compute_hash
from pneumo_keras.storage.output_directory import create_staging_directory, publish_output, validate_output_directory
from pneumo_keras.storage.output_metadata import COMPARISON, write_metadata
from pneumo_keras.studies.results import Results
from pneumo_keras.studies.scoreboard import build_model_ranking

INTERVAL_NOTE = (
    f"Intervals are 95%. A {BOOTSTRAP_METHOD} interval holds the trained models fixed and excludes seed variance. "
    "A difference in accuracy is tested for significance only if both models have at least two seeds."
)
PAGE_TITLE = "Your models on the scoreboard"


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. `str` gives the text that the command prints.

    Attributes:
        summary: One entry for each external model and split, as `--json` prints them.
        predictions: The external models' predictions, with one row per run and test image.
        directory: The directory to which the report was written, or None.
    """

    summary: list[dict[str, Any]]
    predictions: pd.DataFrame
    directory: Path | None = None

    def __str__(self) -> str:
        lines = []
        for entry in self.summary:
            lines.append(f"{entry['model']}, on the {entry['images']} test images of the {entry['split']} split")
            for metric, estimate in _get_estimates(entry).items():
                lines.append(f"  {metric:12} {estimate}, {BOOTSTRAP_METHOD}")
            for model, _, difference, method, outcome in _list_differences(entry):
                lines.append(f"  against {model}: {difference}, {method}: {outcome}")
        return "\n".join([*lines, INTERVAL_NOTE])


def compare(*files: str | Path, out: str | Path | None = None) -> Comparison:
    """Score the predictions of external models on the Kermany test images, and compare them with each reference model.

    Args:
        *files: Tables with the columns `image` and `probability`, and optionally `model`, `split`, `seed`, `subset`,
            `prediction` and `label`. Each run needs exactly one row for each test image of its split.
        out: A directory for `report.html`, `predictions.csv` and `comparison.json`. By default, nothing is written.

    Returns:
        The scores with their 95% intervals, and the difference in accuracy from each reference model.

    Raises:
        InputError: If no file is given, if a file is invalid or incomplete, if several files contain the same run, or
            if `out` contains something other than a comparison.
    """
    output_directory = None if out is None else Path(out).expanduser().resolve()
    if output_directory:
        validate_output_directory(output_directory, COMPARISON)
    predictions = _read_predictions(files)
    results = Results()
    reference = results.predictions.query("subset == 'test'")
    has_reference_name = predictions.model.isin(reference.model)
    predictions["model"] = predictions.model.mask(has_reference_name, predictions.model + " (yours)")

    summary = [_summarize_model(rows, reference) for _, rows in predictions.groupby(["model", "split"], sort=False)]
    comparison = Comparison(summary, predictions)
    if output_directory is None:
        return comparison
    return replace(comparison, directory=_write_comparison(comparison, results, output_directory))


def _read_predictions(files: Sequence[str | Path]) -> pd.DataFrame:
    if not files:
        raise InputError("Pass at least one file of predictions to compare.")
    dataset = load_dataset("recorded")
    runs = [run for file in files for run in read_prediction_file(Path(file).expanduser(), dataset)]
    predictions = pd.concat(runs, ignore_index=True)
    repeated_models = predictions.model[predictions.duplicated([*RUN_COLUMNS, "image"])].unique()
    if len(repeated_models):
        raise InputError(
            f"Several files contain the same run. Give each a different model or seed:{format_items(repeated_models)}"
        )
    return predictions


def _summarize_model(predictions: pd.DataFrame, reference: pd.DataFrame) -> dict[str, Any]:
    """Return the JSON entry for one external model's `predictions` on one split, against each model in `reference`."""
    split = predictions.split.iloc[0]
    estimates = compute_bootstrap_intervals(predictions, HEADLINE_METRICS)
    differences = []
    for _, reference_rows in reference[reference.split == split].groupby("model", sort=False):
        rows = predictions
        if split != "official":  # each seed has its own test images
            rows = predictions[predictions.seed.isin(reference_rows.seed)]
            reference_rows = reference_rows[reference_rows.seed.isin(predictions.seed)]
        if len(reference_rows):
            differences.append(_compare_accuracy(rows, reference_rows))
    return {
        "model": predictions.model.iloc[0],
        "split": split,
        "images": int(predictions.groupby("seed").size().max()),
        "seeds": sorted(predictions.seed.unique().tolist()),
        **{metric: estimate.value for metric, estimate in estimates.items()},
        "intervals": {metric: estimate[1:] for metric, estimate in estimates.items()},
        "interval_method": BOOTSTRAP_METHOD,
        "against": differences,
    }


def _compare_accuracy(predictions: pd.DataFrame, reference: pd.DataFrame) -> dict[str, Any]:
    """Return one item of `against`. With a single run on either side, `significant` is False."""
    difference = paired_difference(predictions, reference, "accuracy")
    method = SEED_METHOD
    is_significant = difference.sign != 0
    if not difference.has_interval:
        difference = compute_bootstrap_difference(predictions, reference, "accuracy")
        method = BOOTSTRAP_METHOD
    return {
        "model": reference.model.iloc[0],
        "difference": difference.value,
        "low": difference.low,
        "high": difference.high,
        "interval_method": method,
        "significant": is_significant,
        "seeds": sorted(reference.seed.unique().tolist()),
    }


def _get_estimates(entry: dict[str, Any]) -> dict[str, Estimate]:
    return {metric: Estimate(entry[metric], *entry["intervals"][metric]) for metric in HEADLINE_METRICS}


def _list_differences(entry: dict[str, Any]) -> list[list[Any]]:
    """Return the model, seed count, difference, interval method and outcome of each item of `entry["against"]`."""
    rows = []
    for item in sorted(entry["against"], key=lambda item: item["difference"]):
        difference = Estimate(item["difference"], item["low"], item["high"])
        if item["interval_method"] == BOOTSTRAP_METHOD:
            outcome = "single run, significance not tested"
        elif item["significant"]:
            outcome = "significantly better" if difference.value > 0 else "significantly worse"
        else:
            outcome = "not statistically significant"
        rows.append([item["model"], len(item["seeds"]), difference.points, item["interval_method"], outcome])
    return rows


def _write_comparison(comparison: Comparison, results: Results, output_directory: Path) -> Path:
    """Write the files of `comparison`, and return the directory in which they were published."""
    predictions = comparison.predictions
    fingerprints = {model: compute_hash(rows.to_csv(index=False)) for model, rows in predictions.groupby("model")}
    metadata = {"format": COMPARISON.format, "kind": "full", "work": fingerprints, "entries": comparison.summary}
    with create_staging_directory(output_directory) as staging_directory:
        write_csv(predictions, staging_directory / "predictions.csv")
        (staging_directory / "report.html").write_text(_render_comparison(comparison, results), encoding="utf-8")
        write_metadata(staging_directory, COMPARISON, metadata)
        return publish_output(staging_directory, output_directory, COMPARISON)


def _render_comparison(comparison: Comparison, results: Results) -> str:
    sections = []
    for entry in comparison.summary:
        metrics = build_metric_table(_get_estimates(entry), f"value (95% {BOOTSTRAP_METHOD} interval)")
        differences = pd.DataFrame(
            _list_differences(entry),
            columns=["reference model", "its seeds", "difference in accuracy", "interval", "outcome"],
        )
        sections.append((entry, metrics, differences))

    ranking = build_model_ranking(results)
    predictions = pd.concat([comparison.predictions, ranking.test_predictions])
    ranking = replace(ranking, test_predictions=predictions[predictions.split.isin(comparison.predictions.split)])
    markdown = render_template(
        "comparison.md.j2",
        title=PAGE_TITLE,
        interval_note=INTERVAL_NOTE,
        sections=sections,
        ranking=format_model_ranking(ranking),
    )
    file_names = ["predictions.csv", COMPARISON.metadata_file]
    return render_page(PAGE_TITLE, convert_markdown_to_html(markdown), file_names=file_names)
