"""`pneumo train`: train the robust-cnn recipe or fine-tune a bundle, and export the result."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.bundles.fine_tuning import load_fine_tuning_model, store_base_bundle
from pneumo_keras.bundles.image_files import find_ood_examples
from pneumo_keras.bundles.publishing import publish_bundle
from pneumo_keras.bundles.trained_model import TrainedModel
from pneumo_keras.data.label_tables import parse_table_options
from pneumo_keras.data.sources import open_dataset, resolve_data_source
from pneumo_keras.messages import InputError
from pneumo_keras.storage.output_directory import validate_output_directory
from pneumo_keras.storage.output_metadata import BUNDLE
from pneumo_keras.studies.discovery import find_study
from pneumo_keras.studies.parameters import assign_parameters, parse_numbers
from pneumo_keras.studies.plan import convert_definition_errors

logger = logging.getLogger(__name__)

STUDY_NAME = "robust-cnn"
ARCHITECTURE_PARAMETERS = {"image_size", "pretrained", "standardise", "frozen_stages"}
FINE_TUNING_DEFAULTS = {"epochs": 12, "learning_rate": 3e-4}  # a low learning rate limits forgetting


def train(
    data: str | Path | None,
    out: str | Path,
    *,
    seed: int = 0,
    quick: bool = False,
    parameters: Mapping[str, object] | None = None,
    columns: Mapping[str, Any] | None = None,
    start: str | Path | None = None,
    unlike: str | Path | None = None,
    **table_options: Any,
) -> Path:
    """Train the robust-cnn recipe on labelled images, and write the model as a bundle.

    Args:
        data: A directory, archive or label table, "demo" for synthetic images, or None for the default dataset.
        out: The output directory.
        seed: The seed of the split and of training.
        quick: Whether to train with the shortened recipe.
        parameters: Values that override the robust-cnn study's parameters, such as `{"epochs": 5}`.
        columns: The label table's column name for each role, as in `load_dataset`.
        start: The directory of a bundle to fine-tune, or "robust-cnn" for the shipped bundle.
        unlike: A directory of out-of-distribution examples that the model must reject.
        **table_options: Further options for reading a label table, as in `load_dataset`.

    Returns:
        The directory that the bundle was written to.

    Raises:
        InputError: If an argument is invalid, an image is unreadable, or `out` is neither empty nor a bundle.
    """
    study = find_study(STUDY_NAME)
    output_directory = Path(out).expanduser().resolve()
    columns = parse_table_options(columns, **table_options)
    validate_output_directory(output_directory, BUNDLE)
    overrides = assign_parameters([study], parameters or {})[study.name]
    seeds = parse_numbers(seeds=[seed])
    base_bundle = Bundle(start) if start else None
    if base_bundle:
        overrides = _build_fine_tuning_parameters(base_bundle, overrides, quick)
    data_source = resolve_data_source(data)
    ood_paths = find_ood_examples(unlike)
    dataset = open_dataset(data_source, columns)

    study_parameters = {"data": data_source, "columns": columns, "seeds": seeds, "quick": quick, **overrides}
    with convert_definition_errors(study, study_parameters):
        job = study.build_jobs(**study_parameters)[0]
        if not base_bundle:
            job.build_network()  # some invalid parameters fail only here
    excluded_count = len(dataset) - sum(len(indices) for indices in job.split.subsets.values())
    if excluded_count:
        logger.warning(
            f"{excluded_count:,} images are excluded from training, because their patient or file is in the test set."
        )

    # These import Keras, which argument validation does not need.
    from pneumo_keras.bundles.threshold_selection import apply_threshold_rule
    from pneumo_keras.studies.report_training import fit_study_job

    if base_bundle:
        job = replace(
            job,
            name=f"{base_bundle.name.removesuffix(', adapted')}, adapted",
            build_model=partial(load_fine_tuning_model, base_bundle),
            recipe=replace(job.recipe, resize=base_bundle.resize),
        )
    job, threshold_rule = apply_threshold_rule(job, is_fine_tuning=bool(base_bundle))
    run = fit_study_job(study, study_parameters, job)
    if base_bundle:
        store_base_bundle(run, base_bundle)
    trained = replace(TrainedModel.from_run(run), threshold_rule=threshold_rule)
    return publish_bundle(trained, ood_paths, output_directory)


def _build_fine_tuning_parameters(base_bundle: Bundle, overrides: Mapping[str, Any], quick: bool) -> dict[str, Any]:
    """Combine the fine-tuning defaults, the user's `overrides` and the input size of `base_bundle`."""
    conflicts = overrides.keys() & ARCHITECTURE_PARAMETERS
    if conflicts:
        raise InputError(f"'{min(conflicts)}' cannot be set together with --from, because the bundle determines it.")
    defaults: dict[str, Any] = dict(FINE_TUNING_DEFAULTS)
    if quick:
        defaults["epochs"] = None  # selects the study's epoch count for quick runs
    return {**defaults, **overrides, "image_size": base_bundle.image_size}
