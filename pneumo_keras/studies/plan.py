"""The plan of a reproduction: the status of each job, and the recorded training time of its reference run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pneumo_keras.messages import InputError, format_duration
from pneumo_keras.paths import REFERENCE_REPORTS_DIRECTORY
from pneumo_keras.reporting.records import Records
from pneumo_keras.storage.csv_io import read_csv
from pneumo_keras.storage.migrations import format_recipe_id
from pneumo_keras.storage.output_directory import list_output_directories
from pneumo_keras.storage.output_metadata import read_metadata
from pneumo_keras.studies.discovery import find_study
from pneumo_keras.studies.processes import SubprocessError, run_in_subprocess
from pneumo_keras.studies.study import Study
from pneumo_keras.training.backbones.weights import WeightsUnavailableError

if TYPE_CHECKING:
    from pneumo_keras.studies.recipe_ids import RecipeIds
    from pneumo_keras.training import Job


@dataclass(frozen=True)
class PlannedJob:
    """One training job of a study."""

    name: str
    status: str  # "recorded", or the result of `get_job_status`
    reference_time: str = ""  # such as "32 min on 2 CPU cores", or empty if the job has no reference run

    @property
    def needs_training(self) -> bool:
        """Whether neither the records nor the cache hold the finished run."""
        return self.status not in ("recorded", "cached")


@dataclass(frozen=True)
class Plan:
    """The jobs of one study. The plan only informs the user and the scheduling: the notebook decides what to train."""

    jobs: Sequence[PlannedJob] = ()  # in the order of the notebook's `make_jobs`
    error: str = ""  # why the jobs could not be built

    @property
    def is_recorded(self) -> bool:
        """Whether every job already has records."""
        return all(job.status == "recorded" for job in self.jobs)


def build_plans(
    parameters_by_study: Mapping[str, dict[str, Any]], data_fingerprints: Mapping[str, str], output_directory: Path
) -> dict[str, Plan]:
    """Return the plan of each study. Its models are built in a child process, so the caller imports no TensorFlow.

    Args:
        parameters_by_study: The notebook parameters of each study.
        data_fingerprints: The fingerprint of each dataset, by its role: "data", "originals" or "external".
        output_directory: The directory whose reports may already hold some of the runs.

    Raises:
        InputError: If a study's definition cells fail with its parameters.
    """
    plans = dict.fromkeys(parameters_by_study, Plan())
    parameters_to_check = {}
    for name, parameters in parameters_by_study.items():
        study = find_study(name)
        if study.role == "model" or study.select_overrides(parameters):
            parameters_to_check[name] = parameters
    if not parameters_to_check:
        return plans
    try:
        return plans | run_in_subprocess(_plan_studies, parameters_to_check, data_fingerprints, output_directory)
    except SubprocessError as error:
        raise InputError(str(error)) from error


def format_plans(plans: Mapping[str, Plan]) -> str:
    """Return the plans as text, with one line for each study and for each job."""
    lines = ["Plan"]
    for name, plan in plans.items():
        lines.append(f"  {name}: {plan.error}" if plan.error else f"  {name}")
        for job in plan.jobs:
            reference = f" (reference run: {job.reference_time})" if job.reference_time else ""
            lines.append(f"    {job.name}: {job.status}{reference}")
    if any(job.reference_time for plan in plans.values() for job in plan.jobs):
        lines.append("These times were recorded for the reference results. The progress bar shows the time left here.")
    return "\n".join(lines)


def find_mergeable_records(output_directory: Path, study: Study, fingerprints: Mapping[str, Any]) -> Records:
    """Return the study's records whose datasets and recipes match `fingerprints`, or empty records if none do."""
    for report_directory in list_output_directories(output_directory / study.name):
        records = Records.read(report_directory)
        recorded_fingerprints = records.provenance["work"]
        if all(recorded_fingerprints.get(name, value) == value for name, value in fingerprints.items()):
            return records
    return Records()


def _plan_studies(
    parameters_by_study: Mapping[str, dict[str, Any]], data_fingerprints: Mapping[str, str], output_directory: Path
) -> dict[str, Plan]:
    plans = {}
    for name, parameters in parameters_by_study.items():
        study = find_study(name)
        try:
            with convert_definition_errors(study, parameters):
                plans[name] = Plan(_plan_jobs(study, parameters, data_fingerprints, output_directory))
        except WeightsUnavailableError as error:  # the other studies can still run
            plans[name] = Plan(error=str(error))
    return plans


@contextmanager
def convert_definition_errors(study: Study, parameters: Mapping[str, Any]) -> Iterator[None]:
    """Raise any error in building the study's jobs as an `InputError` that names the study."""
    try:
        yield
    except WeightsUnavailableError:
        raise
    except InputError as error:
        raise InputError(f"{study.name}: {error}") from error
    except Exception as error:  # the definition cells can raise anything
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise InputError(f"{study.name}: {cause} (with {study.select_overrides(parameters)})") from error


def _plan_jobs(
    study: Study, parameters: dict[str, Any], data_fingerprints: Mapping[str, str], output_directory: Path
) -> list[PlannedJob]:
    from pneumo_keras.studies.recipe_ids import compute_recipe_ids
    from pneumo_keras.training.trainer import get_job_status

    jobs = study.build_jobs(**parameters)
    if not jobs:
        return []
    dataset = jobs[0].dataset
    may_have_reference = dataset.is_kermany and not parameters.get("quick")
    if not may_have_reference and not list_output_directories(output_directory / study.name):
        return [PlannedJob(str(job), get_job_status(job)) for job in jobs]  # recipe ids would take seconds to compute

    recipe_ids = compute_recipe_ids(study, study.defaults | parameters, dataset, jobs)
    fingerprints = {**data_fingerprints, "data": dataset.fingerprint, **recipe_ids.fingerprints}
    records = find_mergeable_records(output_directory, study, fingerprints)
    planned_jobs = []
    for job in jobs:
        status = "recorded" if records.has_predictions(job) else get_job_status(job)
        planned_job = PlannedJob(str(job), status)
        if may_have_reference and planned_job.needs_training and _has_default_recipe(study, job, recipe_ids):
            planned_job = replace(planned_job, reference_time=_describe_reference_time(study, job))
        planned_jobs.append(planned_job)
    return planned_jobs


def _has_default_recipe(study: Study, job: "Job", recipe_ids: "RecipeIds") -> bool:
    """Return whether no edited cell and no parameter changes how `job` trains."""
    default_id = format_recipe_id(study.name, job.name, study.recipe_version, {})
    return recipe_ids.ids[f"{job.name}, {job.split.name}"] == default_id


def _describe_reference_time(study: Study, job: "Job") -> str:
    """Return the training time and hardware of the reference run with the model and split of `job`, or ""."""
    report_directory = REFERENCE_REPORTS_DIRECTORY / study.name
    metadata = read_metadata(report_directory)
    if not metadata:
        return ""
    runs = read_csv(report_directory / "models.csv")
    runs = runs[(runs.model == job.name) & (runs.split == job.split.name) & runs.training_seconds.notna()]
    if runs.empty:
        return ""
    runs_with_seed = runs[runs.seed == job.split.seed]
    run = runs.iloc[0] if runs_with_seed.empty else runs_with_seed.iloc[0]
    hardware = ", ".join(filter(None, run.reindex(["trained_on", "processor"]).dropna()))
    description = f"{format_duration(run.training_seconds)} on {hardware or 'unrecorded hardware'}"
    recipe_version = metadata["work"].get("recipe_version", study.recipe_version)
    if recipe_version != study.recipe_version:
        description += f", with recipe version {recipe_version}"
    return description
