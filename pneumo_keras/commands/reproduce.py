"""`pneumo reproduce`: validate the input, print the plan, and run each study."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from pneumo_keras.data import Dataset
from pneumo_keras.data.label_tables import parse_table_options
from pneumo_keras.data.sources import open_dataset, resolve_data_source
from pneumo_keras.messages import InputError
from pneumo_keras.storage.output_directory import validate_output_directory
from pneumo_keras.storage.output_metadata import REPORT, read_metadata
from pneumo_keras.studies.discovery import find_study, list_studies
from pneumo_keras.studies.experiments import list_configurations, plan_configurations, run_experiments
from pneumo_keras.studies.parameters import assign_parameters, parse_flag, parse_numbers
from pneumo_keras.studies.plan import Plan, build_plans, format_plans
from pneumo_keras.studies.reproductions import save_reproduction_parameters
from pneumo_keras.studies.runner import Outcome, StudyRequest, run_studies_concurrently, run_study
from pneumo_keras.studies.sweeps import Sweep, expand_sweep

DEFAULT_NOTEBOOK_SECONDS = 30  # for a study whose claims.toml has no `seconds`


def reproduce(
    *names: str,
    data: str | Path | None = None,
    originals: str | Path | None = None,
    external: str | Path | None = None,
    out: str | Path = "reports/local",
    seeds: str | Sequence[int] = (0,),
    quick: bool = False,
    parameters: Mapping[str, object] | None = None,
    columns: Mapping[str, Any] | None = None,
    sweep: Sweep | None = None,
    folds: int | None = None,
    scheduler: str | None = None,
    **table_options: Any,
) -> list[Outcome]:
    """Run studies and write their reports. A study that fails does not stop the others.

    With `sweep` or `folds`, only each study's main runs are trained. Their report has no verdicts, and is written to
    a new directory in `out/experiments`.

    Args:
        *names: The studies to run, such as "small-cnn". By default, all to which the other arguments apply.
        data: A directory, an archive, a label table or "demo". By default, `$PNEUMO_DATA` or else the Kermany
            dataset, which is downloaded.
        originals: The full-size files, if `data` is a resized copy.
        external: Labelled images from another hospital, which are used only for testing.
        out: The directory in which each study gets a subdirectory for its report.
        seeds: The random seeds, as integers or as text such as "0,1,2".
        quick: Whether to shorten the recipes. A quick run gets no verdicts.
        parameters: Notebook parameters, such as `{"epochs": 2}`. Each applies to every study that declares it.
        columns: The label table's column name for each role, such as `{"patient": "MRN"}`.
        sweep: The values of each parameter to vary, such as `{"batch_size": [16, 32]}`, or a list of such grids.
        folds: The number of folds for cross-validation by patient.
        scheduler: The address of a Dask scheduler. By default, the studies run on this machine.
        **table_options: `images`, `positive` and `negative`, as for `load_dataset`.

    Returns:
        One outcome for each study, with the attributes `study` (its name), `report` (its report directory, or None if
        it failed) and `summary`. Each combination of a sweep that fails adds an outcome without a report.

    Raises:
        InputError: If an argument or an image is invalid. This is checked before any study runs.
    """
    is_experiment = sweep is not None or folds is not None
    default_names = [name for name, study in list_studies().items() if not is_experiment or study.role == "model"]
    studies = [find_study(name) for name in dict.fromkeys(names or default_names)]
    parameters_by_study = assign_parameters(studies, parameters or {})
    combinations = [assign_parameters(studies, combination) for combination in expand_sweep(sweep)]
    quick = parse_flag(quick=quick)
    output_directory = Path(out).expanduser().absolute()
    columns = parse_table_options(columns, **table_options)
    shared_parameters: dict[str, Any] = {"seeds": parse_numbers(seeds=seeds), "quick": quick, "columns": columns}
    for study in studies:
        validate_output_directory(output_directory / study.name, REPORT)
        study.validate()
        if is_experiment and study.role != "model":
            raise InputError(f"{study.name} trains no image model, so it takes neither a sweep nor --folds.")

    # A summary study needs no images. It reads the reports of the others, so it runs last.
    summary_names = [study.name for study in studies if study.role == "summary"]
    sources = _resolve_sources(data, originals, external) if len(summary_names) < len(studies) else {}
    datasets = {role: _decode_dataset(source, columns if role == "data" else None) for role, source in sources.items()}
    for study in studies:
        for name, value in (sources | shared_parameters).items():
            if name in study.defaults:
                parameters_by_study[study.name][name] = value
    if is_experiment:
        configurations = list_configurations(parameters_by_study, combinations, folds)
        plans = plan_configurations(configurations)
        with _connect_cluster(scheduler, output_directory, sources, columns) as client:
            print(format_plans(plans), flush=True)
            return run_experiments(configurations, plans, datasets, output_directory, client)

    requests = [
        StudyRequest(name, study_parameters, output_directory)
        for name, study_parameters in parameters_by_study.items()
        if name not in summary_names
    ]
    data_fingerprints = {role: dataset.fingerprint for role, dataset in datasets.items()}
    plans = build_plans(parameters_by_study, data_fingerprints, output_directory)
    with _connect_cluster(scheduler, output_directory, sources, columns) as client:
        print(format_plans(plans), flush=True)
        if client is None:
            outcomes = _run_locally(requests, plans)
        else:
            from pneumo_keras.studies.cluster import run_studies_on_cluster

            outcomes = run_studies_on_cluster(client, requests, plans)

    # A summary compares the reports of this call's run type, even if `out` holds some of a higher priority.
    run_type = _get_requested_run_type(data, quick)
    for outcome in outcomes:
        if outcome.report and find_study(outcome.study).role == "model":
            run_type = read_metadata(outcome.report)["kind"]
            save_reproduction_parameters(outcome.study, parameters_by_study[outcome.study], run_type)
    for name in summary_names:
        summary_parameters = parameters_by_study[name] | {"reports": str(output_directory), "kind": run_type}
        outcomes.append(run_study(name, summary_parameters, output_directory))
    return outcomes


def _resolve_sources(
    data: str | Path | None, originals: str | Path | None, external: str | Path | None
) -> dict[str, str]:
    """Return the location of each dataset by its role."""
    sources = {"data": resolve_data_source(data)}
    for role, path in {"originals": originals, "external": external}.items():
        if path:
            sources[role] = resolve_data_source(path)
    if "demo" in sources.values() and sources["data"] != "demo":
        raise InputError("--originals and --external can be 'demo' only if --data is 'demo' too.")
    return sources


def _decode_dataset(source: str, columns: Mapping[str, Any] | None) -> Dataset:
    """Load a dataset and decode every image, which detects truncated files."""
    dataset = open_dataset(source, columns)
    dataset.pixels()
    return dataset


def _connect_cluster(
    scheduler: str | None, output_directory: Path, sources: Mapping[str, str], columns: Mapping[str, Any]
) -> AbstractContextManager[Any]:
    """Create `output_directory`, and return a context of the Dask client or, without `scheduler`, of None."""
    output_directory.mkdir(parents=True, exist_ok=True)
    if not scheduler:
        return nullcontext()
    from pneumo_keras.studies.cluster import connect_client

    shared_paths = {str(output_directory), *sources.values()} - {"demo"}
    if "images" in columns:
        shared_paths.add(columns["images"])
    return connect_client(scheduler, shared_paths)


def _get_requested_run_type(data: str | Path | None, quick: bool) -> str | None:
    if data == "demo":
        return "demo"
    return "quick" if quick else None


def _run_locally(requests: Sequence[StudyRequest], plans: Mapping[str, Plan]) -> list[Outcome]:
    """Run the studies that use about one core concurrently, and then each of the others alone."""

    def is_lightweight(request: StudyRequest) -> bool:
        is_shortened = request.parameters.get("quick") or request.parameters["data"] == "demo"
        return is_shortened or plans[request.name].is_recorded

    def estimate_seconds(request: StudyRequest) -> float:
        plan = plans[request.name]
        if plan.jobs and plan.is_recorded:
            return 0
        return find_study(request.name).config.get("seconds", DEFAULT_NOTEBOOK_SECONDS)

    # Starting the longest first keeps both threads busy until the end.
    lightweight_requests = sorted(filter(is_lightweight, requests), key=estimate_seconds, reverse=True)
    outcomes = {outcome.study: outcome for outcome in run_studies_concurrently(lightweight_requests)}
    for request in requests:
        if request.name not in outcomes:
            outcomes[request.name] = run_study(*request)
    return [outcomes[request.name] for request in requests]
