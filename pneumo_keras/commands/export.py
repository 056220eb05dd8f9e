"""`pneumo export`: write a finished run, or an existing bundle's model, as a bundle."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pneumo_keras.bundles.bundle import Bundle, validate_threshold
from pneumo_keras.bundles.image_files import find_ood_examples
from pneumo_keras.bundles.publishing import publish_bundle
from pneumo_keras.bundles.trained_model import TrainedModel
from pneumo_keras.data.label_tables import parse_table_options
from pneumo_keras.data.sources import open_dataset, resolve_data_source
from pneumo_keras.messages import InputError, format_items
from pneumo_keras.storage.output_directory import validate_output_directory
from pneumo_keras.storage.output_metadata import BUNDLE
from pneumo_keras.studies.discovery import find_study, list_studies
from pneumo_keras.studies.reproductions import list_reproductions
from pneumo_keras.studies.study import Study
from pneumo_keras.training.run_store import RUN_ID_PATTERN

if TYPE_CHECKING:
    from pneumo_keras.training import Run

logger = logging.getLogger(__name__)


def export(
    source: "str | Path | Run",
    out: str | Path,
    *,
    data: str | Path | None = None,
    columns: Mapping[str, Any] | None = None,
    name: str | None = None,
    split: str | None = None,
    seed: int | None = None,
    threshold: float | None = None,
    unlike: str | Path | None = None,
    **table_options: Any,
) -> Path:
    """Write a trained model as a bundle.

    Args:
        source: A `Run`, a run id, a study name or a bundle's directory. For a study, the run is the first that matches
            `name`, `split` and `seed` in its reproductions, ordered by run type and then from newest to oldest. A
            bundle keeps its model and gets a new out-of-distribution detector.
        out: The output directory.
        data: The training data. It is required for a bundle, and for a run that did not store it (see `load_run`).
        columns: The label table's column name for each role, as in `load_dataset`.
        name: The model name of the run.
        split: The split name of the run.
        seed: The seed of the run.
        threshold: A decision threshold that overrides the model's.
        unlike: A directory of out-of-distribution examples that the model must reject.
        **table_options: Further options for reading a label table, as in `load_dataset`.

    Returns:
        The directory that the bundle was written to.

    Raises:
        InputError: If an argument is invalid, no finished run matches, `data` is not the model's training data, or
            `out` is neither empty nor a bundle.
    """
    output_directory = Path(out).expanduser().resolve()
    columns = parse_table_options(columns, **table_options)
    validate_output_directory(output_directory, BUNDLE)
    ood_paths = find_ood_examples(unlike)
    validate_threshold(threshold)

    is_study = source in list_studies()
    if not isinstance(source, str | Path):
        trained = TrainedModel.from_run(source)
    elif not is_study and Path(source).expanduser().is_dir():
        if data is None:
            raise InputError("Exporting a bundle requires --data, the images that it was trained on.")
        trained = TrainedModel.from_bundle(Bundle(source), open_dataset(data, columns))
    elif not is_study and RUN_ID_PATTERN.fullmatch(str(source)):
        from pneumo_keras.training import load_run  # imports Keras

        run = load_run(str(source), data=data, columns=columns, name=name, split=split, seed=seed)
        trained = TrainedModel.from_run(run)
        if threshold is None and "threshold" not in run.metadata:
            logger.warning(f"Run {run.id} did not store its threshold, so 0.5 is used. Override it with --threshold.")
    else:
        options = {"model": name, "split": split, "seed": seed}
        filters = {key: value for key, value in options.items() if value is not None}
        trained = _load_study_model(find_study(str(source)), data, columns, filters)

    if threshold is not None:
        trained = replace(trained, threshold=threshold, threshold_rule="")
    return publish_bundle(trained, ood_paths, output_directory)


def _load_study_model(
    study: Study, data: str | Path | None, columns: Mapping[str, Any], filters: Mapping[str, object]
) -> TrainedModel:
    """Load the study's first finished run whose model name, split and seed match `filters`."""
    if study.role != "model":
        model_studies = [other.name for other in list_studies().values() if other.role == "model"]
        raise InputError(f"{study.name} has no image model. Choose from {', '.join(model_studies)}.")

    unmatched_jobs = []
    for parameters in _list_candidate_parameters(study, data, columns, filters.get("seed", 0)):
        from pneumo_keras.training import find_finished_run  # imports Keras, which is not needed without a candidate

        jobs = study.build_jobs(**{name: value for name, value in parameters.items() if name in study.defaults})
        for job in sorted(jobs, key=lambda job: (job.role != "main", job.split.name != "official")):
            if any(job.identity[key] != value for key, value in filters.items()):
                unmatched_jobs.append(str(job))
            elif run := find_finished_run(job):
                logger.warning(f"{job.dataset.description}. {job.dataset.load_summary}")
                return TrainedModel.from_run(run, quick=parameters.get("quick", False))

    message = (
        f"The cache has no matching finished run of {study.name}. Run `pneumo reproduce {study.name}` first, with an "
        "--out that has no records of the run, because records hold no weights. To export a run of an earlier "
        "release, pass its id from `pneumo runs`."
    )
    if unmatched_jobs:
        message += f" The latest reproductions had these runs:{format_items(dict.fromkeys(unmatched_jobs), 30)}"
    raise InputError(message)


def _list_candidate_parameters(
    study: Study, data: str | Path | None, columns: Mapping[str, Any], seed: object
) -> list[dict[str, Any]]:
    """Return the parameters of the study's reproductions whose data still exists, in order of preference."""
    candidates = [reproduction["parameters"] for reproduction in list_reproductions(study)]
    if data:
        data_source = resolve_data_source(data)
        candidates = [parameters for parameters in candidates if parameters["data"] == data_source]
        # Fall back to the defaults, for a study that was run in Jupyter or was interrupted.
        candidates.append({"data": data_source, "columns": columns, "seeds": [seed]})
    return [
        parameters for parameters in candidates if parameters["data"] == "demo" or Path(parameters["data"]).exists()
    ]
