"""Fill a `Report`'s records: load them, or merge existing ones and train the jobs that they lack."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pneumo_keras import training  # loads its modules, and so TensorFlow, on first attribute access
from pneumo_keras.data import Dataset
from pneumo_keras.messages import InputError
from pneumo_keras.reporting.records import MissingRecordsError, Records
from pneumo_keras.studies.plan import find_mergeable_records
from pneumo_keras.studies.report_display import display_caveat
from pneumo_keras.studies.report_state import ReportState, read_recorded_results
from pneumo_keras.studies.study import Study

if TYPE_CHECKING:
    from pneumo_keras.studies.recipe_ids import RecipeIds
    from pneumo_keras.training import Job, Run
    from pneumo_keras.training.runs import JobRun

Tables = Mapping[str, pd.DataFrame]
RunEvaluator = Callable[["Run", Dataset | None], Tables]

EVALUATOR_KEY = "examination"  # the key of the `evaluate_run` function among a report's stored fingerprints
MAX_HEAT_MAP_IMAGES_PER_CLASS = 100


def reset_records(
    state: ReportState, jobs: Sequence["Job"] = (), functions: Mapping[str, Callable[..., Any]] | None = None
) -> None:
    """Identify the recipes of `jobs` and `functions`, and replace the records with recorded or empty ones."""
    from pneumo_keras.studies.recipe_ids import compute_recipe_ids  # imports TensorFlow

    # The notebook may still hold the previous `Records`, which must not show the results of another recipe.
    state.records.tables.clear()
    state.records = Records()
    state.run_counts.clear()
    recipe_ids = compute_recipe_ids(state.study, state.parameters, state.dataset, jobs, functions)
    if state.is_recorded:
        _check_recipes_are_recorded(state, recipe_ids)
        state.records = read_recorded_results(state.study, state.dataset)
        return
    state.recipe_fingerprints = recipe_ids.fingerprints
    state.record_manifests()
    if state.run_type == "edited":
        display_caveat(state.caveat)


def _check_recipes_are_recorded(state: ReportState, recipe_ids: "RecipeIds") -> None:
    """Raise `MissingRecordsError` if the notebook defines other recipes than the recorded ones."""
    study = state.study
    is_unrecorded_edit = recipe_ids.is_edited and state.run_type == "full"
    if state.recorded_version == study.recipe_version:
        # A job that never ran, for example because its weights were unavailable, has no recorded id to compare.
        recorded_ids = state.recorded_metadata["work"]
        has_other_id = any(recorded_ids.get(key, recipe_id) != recipe_id for key, recipe_id in recipe_ids.ids.items())
        is_mismatch = has_other_id or is_unrecorded_edit
    else:
        # `pneumo report` passes the recorded parameters, which need not be the defaults of a later recipe version.
        is_mismatch = is_unrecorded_edit and state.staging_directory is None
    if is_mismatch:
        advice = study.describe_source_edit() if study.is_source_edited else "To see the records, undo the change."
        raise MissingRecordsError(
            "There is no record of this recipe: a parameter or a cell differs from the recorded run. To train it, "
            f'set `data` to a directory of images, or to "demo", and run the notebook from the top. {advice}'
        )


def train_jobs(state: ReportState, jobs: Sequence["Job"], evaluate_run: RunEvaluator | None) -> None:
    """Set `state.records` to the records of `jobs`, training only those that the output directory lacks."""
    reset_records(state, jobs, {EVALUATOR_KEY: evaluate_run} if evaluate_run else None)
    if state.is_recorded:
        return
    if any(job.dataset.fingerprint != state.dataset.fingerprint for job in jobs):
        raise InputError("The jobs and the report use different images. Pass the same dataset to both.")
    if state.output_directory:
        state.records = find_mergeable_records(state.output_directory, state.study, state.input_fingerprints)
        state.record_manifests()
    for job in jobs:
        is_main = job.split.name == jobs[0].split.name and job.role != "variation"
        _complete_job_records(state, job, is_main, evaluate_run if job is jobs[0] else None)
    if recorded_count := len(state.records.select("models")) - state.run_counts.total():
        state.run_counts["recorded earlier"] = recorded_count


def _complete_job_records(state: ReportState, job: "Job", is_main: bool, evaluate_run: RunEvaluator | None) -> None:
    """Add what the records lack for `job`: its run, its external predictions, or the tables of `evaluate_run`."""
    records = state.records
    external = state.datasets.get("external")
    previous_fingerprints = records.provenance.get("work", {})
    lacks_external = is_main and external is not None and not records.has_predictions(job, "external")
    lacks_evaluation = evaluate_run is not None and EVALUATOR_KEY not in previous_fingerprints

    run: JobRun | None = None
    if not records.has_predictions(job):
        run = fit_study_job(state.study, state.parameters, job)
        for name, rows in build_run_tables(state.study, state.parameters, run).items():
            records.append_rows(name, rows)
        if is_main and job.role == "main" and records.select("heat_maps", model=job.name).empty:
            with suppress(InputError):  # Grad-CAM needs a feature map, which not every model has
                _record_heat_maps(records, run)
        state.run_counts["reused from the cache" if run.is_reused else "newly trained"] += 1
    elif lacks_evaluation:
        run = fit_study_job(state.study, state.parameters, job)
    elif lacks_external:
        run = _find_recorded_run(records, job)
    if run is None:
        return

    if external is not None and lacks_external and _matches_records(records, run):
        records.append_rows("predictions", run.predict(external))
    has_new_external = lacks_external and "external" not in previous_fingerprints
    if evaluate_run and (lacks_evaluation or has_new_external):
        _record_evaluation(records, job, evaluate_run(run, external))


def fit_study_job(study: Study, parameters: Mapping[str, Any], job: "Job") -> "JobRun":
    """Return the run of `job`, after storing with it the study and the `parameters` that built the job."""
    run = training.fit(job)
    overrides = study.select_overrides(parameters)
    run.update_metadata(study=study.name, study_parameters=overrides, quick=parameters.get("quick", False))
    return run


def _find_recorded_run(records: Records, job: "Job") -> "JobRun | None":
    """Return the cached run that produced the records of `job`, if this machine has it."""
    run = training.find_finished_run(job)
    return run if run is not None and _matches_records(records, run) else None


def _matches_records(records: Records, run: "JobRun") -> bool:
    """Return whether `run` is the recorded run, as opposed to the same seed trained on another machine."""
    recorded = records.select("predictions", **run.job.identity, subset="test").probability
    return bool(np.allclose(recorded, run.metadata["probabilities"]["test"], rtol=1e-6))


def build_run_tables(study: Study, parameters: Mapping[str, Any], run: "JobRun") -> dict[str, pd.DataFrame]:
    """Return the rows of `run` in the tables `models`, `history` and `predictions`."""
    values = {name: parameters.get(name, default) for name, default in study.training_defaults.items()}
    row = run.describe() | {"run_id": run.id, "study_parameters": json.dumps(values, default=str)}
    return {"models": pd.DataFrame([row]), "history": run.history, "predictions": run.predictions}


def _record_heat_maps(records: Records, run: "JobRun") -> None:
    """Add the mean Grad-CAM map of a sample of the test images of each class."""
    test_set = run.get_images("test")
    shuffled = test_set.manifest.sample(frac=1, random_state=0)
    sample = test_set.subset(shuffled.groupby("label").head(MAX_HEAT_MAP_IMAGES_PER_CLASS).index.to_numpy())
    heat_maps = run.heat_maps(sample)
    for label, rows in sample.manifest.groupby("label"):
        mean_map = pd.DataFrame(heat_maps[rows.index].mean(axis=0)).rename_axis(index="row", columns="column")
        cells = mean_map.stack().rename("heat").reset_index()
        records.append_rows("heat_maps", cells.assign(**run.job.identity, label=label, images=len(rows)))


def _record_evaluation(records: Records, job: "Job", tables: Tables) -> None:
    """Store `tables`. Predictions are appended, unless their subset is already recorded."""
    for name, table in tables.items():
        if name != "predictions":
            records.set_table(name, table)
        elif not records.has_predictions(job, table.subset.iloc[0]):
            records.append_rows(name, table)
