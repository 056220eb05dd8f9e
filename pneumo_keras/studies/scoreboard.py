"""Collect the data of an output directory's scoreboard."""

from pathlib import Path

import pandas as pd

from pneumo_keras.reporting.model_ranking import ModelRanking
from pneumo_keras.reporting.scoreboard import Scoreboard, StudySummary, write_scoreboard_pages
from pneumo_keras.storage.csv_io import read_csv
from pneumo_keras.storage.output_metadata import read_metadata
from pneumo_keras.studies.discovery import list_studies
from pneumo_keras.studies.results import Results


def write_scoreboard(output_directory: Path) -> None:
    """Write `README.md` and `index.html` for the reports in `output_directory`, and update each report's links."""
    results = Results(output_directory)
    summaries = []
    missing_studies = []
    for name, study in list_studies().items():
        metadata = read_metadata(output_directory / name)
        # A summary study is out of date once the reports that it read have changed.
        if not metadata or (study.role == "summary" and metadata.get("results") != results.fingerprint):
            missing_studies.append(name)
            continue
        summary = StudySummary(name, study.title, metadata["kind"], metadata["caveat"], study.paper, study.claims)
        if summary.has_verdicts:
            summary.headline = metadata.get("headline", "")
            summary.conclusion = metadata.get("conclusion", "")
            summary.findings = read_csv(output_directory / name / "findings.csv")
        summaries.append(summary)
    ranking = build_model_ranking(results) if results.compared_records else None
    scoreboard = Scoreboard(summaries, missing_studies, ranking, _group_external_predictions(results))
    write_scoreboard_pages(scoreboard, output_directory)


def _group_external_predictions(results: Results) -> dict[str, pd.DataFrame]:
    """Return the predictions on each external dataset, by its name."""
    predictions = results.predictions.query("subset == 'external'")
    dataset_names = predictions.model.map(results.describe_images("external"))
    return {str(name): rows for name, rows in predictions.groupby(dataset_names, sort=False)}


def build_model_ranking(results: Results) -> ModelRanking:
    """Collect the test predictions of the compared models and the baseline, and the data for their caption."""
    metadata = results.metadata
    reference_images = ""
    if results.reference_studies:
        provenance = results.records[results.reference_studies[0]].provenance
        reference_images = provenance["data"]["data"]["description"]
    return ModelRanking(
        test_predictions=pd.concat([results.predictions, results.baseline_predictions]).query("subset == 'test'"),
        runs=results.models,
        caveat=metadata["caveat"],
        images=metadata["data"]["data"]["description"],
        reference_studies=results.reference_studies,
        reference_images=reference_images,
    )
