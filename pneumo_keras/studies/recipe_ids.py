"""Recipe ids, which identify the recipe of a record. They are equal on every machine and library version.

An id is text such as `small-cnn/small-cnn@1?epochs=3`: the study, the model, the recipe version, and the training
parameters that differ from their defaults. A job has that recipe if it equals the job that the study's pinned source
builds in the same process, so the environment does not affect the comparison.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import Any

from pneumo_keras.data import Dataset
from pneumo_keras.messages import InputError
from pneumo_keras.storage.hashing import compute_hash
from pneumo_keras.storage.migrations import format_recipe_id
from pneumo_keras.studies.procedure_comparison import Procedure, ProcedureComparer, hash_procedure
from pneumo_keras.studies.study import Study
from pneumo_keras.training.cache_key import describe_environment
from pneumo_keras.training.recipe import Job


@dataclass(frozen=True)
class RecipeIds:
    """The recipe ids of one execution of a notebook."""

    version: int | str
    ids: dict[str, str]  # by "MODEL, SPLIT", or by the role of a function
    is_edited: bool  # whether any procedure differs from the study's pinned recipe
    code_hashes: dict[str, str]  # of the recipes that no version pins, to detect an edit in an imported module

    @property
    def fingerprints(self) -> dict[str, Any]:
        """The entries for a report's `work`. Two reports are merged only if their common entries are equal."""
        return {"recipe_version": self.version, "edited": self.is_edited} | self.ids | self.code_hashes


def compute_recipe_ids(
    study: Study,
    parameters: Mapping[str, Any],
    dataset: Dataset,
    jobs: Sequence[Job] = (),
    functions: Mapping[str, Callable[..., Any]] | None = None,
) -> RecipeIds:
    """Return the ids of `jobs` and of `functions` by role, which the study's notebook built from `parameters`."""
    comparer = ProcedureComparer()
    procedures = _index_jobs(jobs, comparer) | dict(functions or {})
    current_source = _StudySource(study, study.training_defaults, parameters, dataset, comparer)
    pinned_source = None
    if study.pinned_study:
        pinned_source = _StudySource(study.pinned_study, study.pinned_defaults, parameters, dataset, comparer)
    elif not study.is_pinned:
        pinned_source = current_source

    ids = {}
    code_hashes = {}
    is_edited = False
    for key, procedure in procedures.items():
        overrides = pinned_source.find_effective_overrides(key, procedure) if pinned_source else None
        is_code_edited = overrides is None
        if overrides is None:
            overrides = _describe_code_edit(current_source, key, procedure)
        if any(value not in study.grid.get(name, ()) for name, value in overrides.items()):
            is_edited = study.is_pinned
        if parameters.get("quick"):
            overrides["quick"] = True
        procedure_name = procedure.name if isinstance(procedure, Job) else key
        ids[key] = format_recipe_id(study.name, procedure_name, study.recipe_version, overrides)
        if (is_code_edited or not study.is_pinned) and not dataset.is_recorded:
            code_hashes[f"{key}, code in {compute_hash(describe_environment())}"] = hash_procedure(procedure)
    return RecipeIds(study.recipe_version, ids, is_edited, code_hashes)


def _format_job_key(job: Job) -> str:
    return f"{job.name}, {job.split.name}"


def _index_jobs(jobs: Sequence[Job], comparer: ProcedureComparer) -> dict[str, Procedure]:
    """Return the first job for each model and split, and check that the others have the same recipe."""
    jobs_by_key: dict[str, Procedure] = {}
    for job in jobs:
        first_job = jobs_by_key.setdefault(_format_job_key(job), job)
        if not comparer.are_equal(first_job, job):
            raise InputError(f"Two jobs named {job.name} have different recipes. Give each a unique name.")
    return jobs_by_key


def _describe_code_edit(source: "_StudySource", key: str, procedure: Procedure) -> dict[str, Any]:
    """Return the parameters for the id of a procedure that the pinned source does not build."""
    overrides = source.find_effective_overrides(key, procedure)
    if overrides is None:  # the running notebook also differs from its saved script
        overrides = source.overrides | {"unsaved": True}
    return overrides | {"code": source.study.source_checksum}


class _StudySource:
    """A study's definition cells, executed with the notebook's parameters or with some of them at their defaults."""

    def __init__(
        self,
        study: Study,
        defaults: Mapping[str, Any],
        parameters: Mapping[str, Any],
        dataset: Dataset,
        comparer: ProcedureComparer,
    ) -> None:
        self.study = study
        self.dataset = dataset
        self.comparer = comparer
        parameters = {name: value for name, value in parameters.items() if name in study.defaults}
        self.overrides = {name: value for name, value in parameters.items() if defaults.get(name, value) != value}
        self.base_parameters = parameters | {name: defaults[name] for name in defaults if name in study.defaults}
        self.namespaces: dict[frozenset[str], dict[str, Any]] = {}

    def find_effective_overrides(self, key: str, procedure: Procedure) -> dict[str, Any] | None:
        """Return the overrides that affect `procedure`, or None if this source does not build it.

        A parameter that only determines which jobs exist, such as a flag for further splits, affects no procedure.
        """
        active_names = frozenset(self.overrides)
        reference = self._build_procedure(key, procedure, active_names)
        if reference is None or not self.comparer.are_equal(procedure, reference):
            return None
        effective_overrides = {}
        for name, value in self.overrides.items():
            candidate = self._build_procedure(key, procedure, active_names - {name})
            if candidate is None:
                continue
            if self.comparer.are_equal(reference, candidate):
                active_names -= {name}
            else:
                effective_overrides[name] = value
        return effective_overrides

    def _build_procedure(self, key: str, procedure: Procedure, active_names: frozenset[str]) -> Procedure | None:
        """Return this source's counterpart of `procedure`, with only the overrides in `active_names`."""
        if active_names not in self.namespaces:
            overrides = {name: self.overrides[name] for name in active_names}
            self.namespaces[active_names] = self._execute_definitions(overrides)
        name = key if isinstance(procedure, Job) else getattr(procedure, "__name__", "")
        return self.namespaces[active_names].get(name)

    def _execute_definitions(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """Return the definitions by name and the first job for each key, without repeating the cells' output."""
        try:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                definitions = self.study.load_definitions(**self.base_parameters | overrides)
                jobs = definitions["make_jobs"](self.dataset) if "make_jobs" in definitions else []
        except InputError:  # the source rejects this combination of parameters
            return {}
        return definitions | {_format_job_key(job): job for job in reversed(jobs)}
