"""`pneumo report`: render reports from their records."""

from pathlib import Path

from pneumo_keras.messages import InputError
from pneumo_keras.paths import REFERENCE_REPORTS_DIRECTORY
from pneumo_keras.reporting.experiment_report import EXPERIMENTS_DIRECTORY_NAME, publish_experiment
from pneumo_keras.reporting.records import Records
from pneumo_keras.storage.atomic_write import acquire_lock
from pneumo_keras.storage.output_directory import list_output_directories, validate_output_directory
from pneumo_keras.storage.output_metadata import REPORT, read_metadata
from pneumo_keras.studies.discovery import find_study, list_studies
from pneumo_keras.studies.runner import Outcome, StudyRequest, run_studies_concurrently
from pneumo_keras.studies.scoreboard import write_scoreboard

FORMAT_1_SUMMARY = "unchanged, because release 0.3.0 wrote incomplete records. `pneumo reproduce` completes them"


def report(*names: str, out: str | Path = "reports/local") -> list[Outcome]:
    """Render existing reports again from their records, without images, weights, cache or network.

    Args:
        *names: The studies to render, such as "small-cnn". By default, all that have records in `out`.
        out: The directory that holds the reports.

    Returns:
        One outcome for each report, archived ones and experiments included, as for `reproduce`.

    Raises:
        InputError: If `out` has no records at all, or none of a study in `names`.
    """
    output_directory = Path(out).expanduser().absolute()
    outcomes = []
    requests = []
    summary_requests = []  # these read the other reports, so they run last
    for name in dict.fromkeys(names or list_studies()):
        study = find_study(name)
        study.validate()
        report_directories = list_output_directories(output_directory / name)
        for directory in sorted(output_directory.glob(f"{EXPERIMENTS_DIRECTORY_NAME}/{name}-*")):
            if read_metadata(directory).get("study") == name:
                outcomes.append(Outcome(name, directory, publish_experiment(Records.read(directory), directory)))
        if names and not report_directories and not any(outcome.study == name for outcome in outcomes):
            raise InputError(f"{output_directory} has no records of {name}. Run `pneumo reproduce {name}` first.")
        for report_directory in report_directories:
            validate_output_directory(report_directory, REPORT)
            metadata = read_metadata(report_directory)
            if study.role == "summary":
                parameters = {"reports": str(report_directory.parent), "kind": metadata["kind"]}
                summary_requests.append(StudyRequest(name, parameters, report_directory.parent, defer_scoreboard=True))
            elif metadata["format"] == 1:
                outcomes.append(Outcome(name, report_directory, FORMAT_1_SUMMARY))
            else:
                parameters = {key: value for key, value in metadata["parameters"].items() if key in study.defaults}
                parameters["data"] = str(report_directory)
                requests.append(StudyRequest(name, parameters, report_directory.parent, defer_scoreboard=True))
    if not (outcomes or requests or summary_requests):
        raise InputError(
            f"{output_directory} has no records. Run `pneumo reproduce` first, "
            f"or copy the reference results from {REFERENCE_REPORTS_DIRECTORY}."
        )
    try:
        return outcomes + run_studies_concurrently(requests) + run_studies_concurrently(summary_requests)
    finally:
        for directory in {request.output_directory for request in requests + summary_requests}:
            with acquire_lock(directory / "scoreboard"):
                write_scoreboard(directory)
