"""Run experiments: sweeps and cross-validation.

An experiment trains a study's main jobs without executing its notebook, so it gives no verdicts. It resumes from the
cache, and its directory is named after its runs, so it never replaces other records.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from pneumo_keras.data import Dataset, load_dataset, make_folds
from pneumo_keras.environment import get_versions
from pneumo_keras.evaluation.predictions import RUN_COLUMNS
from pneumo_keras.messages import InputError
from pneumo_keras.reporting.experiment_report import EXPERIMENTS_DIRECTORY_NAME, publish_experiment
from pneumo_keras.reporting.provenance import describe_dataset
from pneumo_keras.reporting.records import Records
from pneumo_keras.reporting.run_table import format_parameters
from pneumo_keras.storage.hashing import compute_hash
from pneumo_keras.storage.output_metadata import REPORT
from pneumo_keras.studies.discovery import find_study
from pneumo_keras.studies.parameters import parse_value
from pneumo_keras.studies.plan import Plan, PlannedJob, convert_definition_errors
from pneumo_keras.studies.processes import SubprocessError, run_in_subprocess
from pneumo_keras.studies.report_training import Tables, build_run_tables, fit_study_job
from pneumo_keras.studies.runner import Outcome

if TYPE_CHECKING:
    from pneumo_keras.training import Job

RunResult = list[Tables] | SubprocessError  # the tables of each run of one task


@dataclass(frozen=True)
class Configuration:
    """One study with one combination of a sweep."""

    study_name: str
    shared_parameters: dict[str, Any]
    combination: dict[str, Any]
    fold_count: int | None

    def __str__(self) -> str:
        return f"{self.study_name} {format_parameters(self.combination)}".strip()

    @property
    def parameters(self) -> dict[str, Any]:
        """The parameters that are passed to the study."""
        return self.shared_parameters | self.combination

    def build_jobs(self) -> list["Job"]:
        """Return the study's main jobs on its first split or, for cross-validation, on each fold."""
        jobs = find_study(self.study_name).build_jobs(**self.parameters)
        jobs = [job for job in jobs if job.role == "main"]
        if not jobs:
            raise InputError("make_jobs returns no job with role='main'.")
        jobs = [job for job in jobs if job.split.name == jobs[0].split.name]
        if len({str(job) for job in jobs}) < len(jobs):
            raise InputError("Two jobs have the same name, split and seed. Give each a unique name.")
        if self.fold_count is None:
            return jobs
        return [
            replace(job, split=fold)
            for job in jobs
            for fold in make_folds(job.dataset, self.fold_count, job.split.seed)
        ]


def list_configurations(
    parameters_by_study: Mapping[str, dict[str, Any]],
    combinations: Sequence[Mapping[str, dict[str, Any]]],
    folds: int | None,
) -> list[Configuration]:
    """Return each study's distinct configurations. Each of `combinations` is a result of `assign_parameters`."""
    fold_count = None if folds is None else parse_value("folds", folds, int)
    configurations: dict[str, Configuration] = {}
    for name, parameters in parameters_by_study.items():
        defaults = find_study(name).defaults
        for combination in combinations:
            configuration = Configuration(name, parameters, combination[name], fold_count)
            configurations.setdefault(repr([name, defaults | configuration.parameters]), configuration)
    return list(configurations.values())


def plan_configurations(configurations: Sequence[Configuration]) -> dict[str, Plan]:
    """Return the plan of each configuration by its name, or raise `InputError` if any cannot build its jobs."""
    try:
        return run_in_subprocess(_build_plans, configurations)
    except SubprocessError as error:
        raise InputError(str(error)) from error


def run_experiments(
    configurations: Sequence[Configuration],
    plans: Mapping[str, Plan],
    datasets: Mapping[str, Dataset],
    output_directory: Path,
    client: Any = None,
) -> list[Outcome]:
    """Train the configurations, on Dask if `client` is given, and publish one report for each study.

    A configuration with a failed run is omitted from the report, and gets an outcome of its own.
    """
    if client is None:
        tasks = [(configuration, slice(None)) for configuration in configurations]
        results = [_train_locally(*task) for task in tasks]
    else:
        from pneumo_keras.studies.cluster import map_on_cluster

        tasks = [
            (configuration, slice(index, index + 1))
            for configuration in configurations
            for index in range(len(plans[str(configuration)].jobs))
        ]
        results = map_on_cluster(client, _train_runs, tasks)

    errors = {
        str(task[0]): result for task, result in zip(tasks, results, strict=True) if isinstance(result, SubprocessError)
    }
    records_by_study: dict[str, Records] = defaultdict(Records)
    for (configuration, _), result in zip(tasks, results, strict=True):
        if isinstance(result, SubprocessError) or str(configuration) in errors:
            continue
        for tables in result:
            for name, rows in tables.items():
                rows = rows.assign(configuration=configurations.index(configuration))
                records_by_study[configuration.study_name].append_rows(name, rows)

    outcomes = []
    for name, records in records_by_study.items():
        study_configurations = [item for item in configurations if item.study_name == name]
        records.provenance = _build_metadata(study_configurations[0], records, datasets)
        records.provenance["failed"] = [str(item) for item in study_configurations if str(item) in errors]
        directory = output_directory / EXPERIMENTS_DIRECTORY_NAME / f"{name}-{records.provenance['work']['runs'][:8]}"
        outcomes.append(Outcome(name, directory, publish_experiment(records, directory)))
    failures = [item for item in configurations if str(item) in errors]
    return outcomes + [Outcome(item.study_name, None, f"FAILED. {item}: {errors[str(item)]}") for item in failures]


def _build_plans(configurations: Sequence[Configuration]) -> dict[str, Plan]:
    from pneumo_keras.training.trainer import get_job_status

    plans = {}
    for configuration in configurations:
        with convert_definition_errors(find_study(configuration.study_name), configuration.parameters):
            jobs = [PlannedJob(str(job), get_job_status(job)) for job in configuration.build_jobs()]
        plans[str(configuration)] = Plan(jobs)
    return plans


def _train_locally(configuration: Configuration, job_slice: slice) -> RunResult:
    try:
        return run_in_subprocess(_train_runs, configuration, job_slice)
    except SubprocessError as error:
        return error


def _train_runs(configuration: Configuration, job_slice: slice) -> list[Tables]:
    """Train a slice of the configuration's jobs, and return the tables of each run."""
    study = find_study(configuration.study_name)
    parameters = configuration.parameters
    external = load_dataset(parameters["external"]) if parameters.get("external") else None
    run_tables: list[Tables] = []
    for job in configuration.build_jobs()[job_slice]:
        run = fit_study_job(study, parameters, job)
        tables = build_run_tables(study, parameters, run)
        if external is not None:
            tables["predictions"] = pd.concat([tables["predictions"], run.predict(external)], ignore_index=True)
        run_tables.append(tables)
    return run_tables


def _build_metadata(configuration: Configuration, records: Records, datasets: Mapping[str, Dataset]) -> dict[str, Any]:
    run_type = "quick" if configuration.parameters.get("quick") else "partial"
    datasets = {role: dataset for role, dataset in datasets.items() if role in configuration.parameters}
    descriptions = {role: describe_dataset(dataset) for role, dataset in datasets.items()}
    runs = records.models[[*RUN_COLUMNS, "run_id", "study_parameters", "threshold"]]
    return {
        "format": REPORT.format,
        "study": configuration.study_name,
        "kind": "demo" if datasets["data"].is_demo else run_type,
        "folds": configuration.fold_count,
        "data": descriptions,
        "has_patient_ids": bool(datasets["data"].has_patient_id.all()),
        "private": not all(dataset.is_public for dataset in datasets.values()),
        "versions": get_versions(),
        "work": {"runs": compute_hash(runs.to_csv(index=False), descriptions)},
    }
