"""Compare and hash procedures, regardless of their seeds and devices. A procedure is a job or a function."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from pneumo_keras.data import make_split
from pneumo_keras.messages import InputError
from pneumo_keras.storage.hashing import compute_hash
from pneumo_keras.training.cache_key import describe_recipe, get_training_settings, hash_weights
from pneumo_keras.training.description import describe
from pneumo_keras.training.recipe import Job

Procedure = Job | Callable[..., Any]
NOMINAL_STEP_COUNT = 10_000  # fixed, so that the description of a learning-rate schedule ignores the dataset's size


class ProcedureComparer:
    """Compares procedures within one process, and caches their descriptions."""

    def __init__(self) -> None:
        self._descriptions: dict[tuple[str, int], tuple[object, Any]] = {}

    def are_equal(self, procedure: Procedure, reference: Procedure) -> bool:
        """Return whether the two compute the same result, given the same seed and devices."""
        if not (isinstance(procedure, Job) and isinstance(reference, Job)):
            return describe(procedure) == describe(reference)
        if self._describe_settings(procedure) != self._describe_settings(reference):
            return False
        if procedure.build_model is reference.build_model:
            return True
        if procedure.dataset.is_recorded and self._describe_builder(procedure) == self._describe_builder(reference):
            return True  # nothing will be trained, and building a backbone takes seconds
        description = self._describe_model(procedure)
        try:
            return description == self._describe_model(reference)
        except InputError:  # for example, only the reference needs pretrained weights and the machine is offline
            return False

    def _memoize(self, category: str, subject: object, compute: Callable[[], Any]) -> Any:
        key = (category, id(subject))
        if key not in self._descriptions:
            self._descriptions[key] = (subject, compute())  # holding `subject` prevents the reuse of its id
        return self._descriptions[key][1]

    def _describe_settings(self, job: Job) -> Any:
        def describe_settings() -> Any:
            settings = get_training_settings(job, NOMINAL_STEP_COUNT)
            return describe([settings, _reset_seed(job).build_augmentation(), job.recipe.threshold])

        return [
            self._memoize("recipe", job.recipe, describe_settings),
            self._memoize("split", job.split, lambda: _describe_split_rule(job)),
        ]

    def _describe_builder(self, job: Job) -> Any:
        return self._memoize("builder", job.build_model, lambda: describe(job.build_model))

    def _describe_model(self, job: Job) -> Any:
        def describe_model() -> Any:
            model = _reset_seed(job).build_network()
            return [describe(model), hash_weights(model.weights)]

        return self._memoize("model", job.build_model, describe_model)


def hash_procedure(procedure: Procedure) -> str:
    """Return a hash of the code and settings of `procedure`, which is comparable only within one environment."""
    if not isinstance(procedure, Job):
        return compute_hash(describe(procedure))
    job = _reset_seed(procedure)
    recipe_description = describe_recipe(job, *job.build(), NOMINAL_STEP_COUNT)
    return compute_hash(recipe_description, describe(job.recipe.threshold), _describe_split_rule(procedure))


def _reset_seed(job: Job) -> Job:
    return replace(job, split=replace(job.split, seed=0))


def _describe_split_rule(job: Job) -> Any:
    """Describe the arguments of `make_split` that give the job's split or, if none do, the split's row indices."""
    split = job.split
    options: dict[str, Any] = {"random_validation": split.random_validation, "validation_seed": split.validation_seed}
    with suppress(InputError):
        expected = make_split(job.dataset, split.name, split.seed, **options)
        if all(np.array_equal(rows, split.subsets[subset]) for subset, rows in expected.subsets.items()):
            return [split.name, options]
    return describe(split.subsets)
