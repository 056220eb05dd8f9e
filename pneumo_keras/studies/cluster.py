"""Run studies on a Dask cluster whose workers share this machine's file system.

Each training job is a task. Each notebook is another task, which waits for its jobs and finds their runs in the cache.
If a worker dies, Dask reschedules its task, and training resumes from the checkpoint.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from pneumo_keras.messages import InputError, format_items
from pneumo_keras.progress import console
from pneumo_keras.storage.cache import get_cache_root
from pneumo_keras.studies.discovery import find_study, get_studies_root
from pneumo_keras.studies.plan import Plan
from pneumo_keras.studies.processes import SubprocessError, run_in_subprocess
from pneumo_keras.studies.runner import Outcome, StudyRequest, run_study

try:
    import distributed
except ImportError as error:
    raise InputError("--scheduler needs Dask: install the extra, as in `pip install '.[cluster]'`.") from error

CONNECTION_TIMEOUT_SECONDS = 15
WORKER_TIMEOUT_SECONDS = 20


def connect_client(address: str, shared_paths: Iterable[str]) -> distributed.Client:
    """Connect to the scheduler at `address`, and check that all workers can access the cache and `shared_paths`."""
    try:
        client = distributed.Client(address, timeout=CONNECTION_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot connect to a Dask scheduler at {address}.") from error
    with ExitStack() as on_error:
        on_error.callback(client.close)
        try:
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise InputError(f"The scheduler at {address} has no workers. Start some with `dask worker`.") from error
        _validate_shared_paths(client, shared_paths)
        on_error.pop_all()
    return client


def run_studies_on_cluster(
    client: distributed.Client, requests: Sequence[StudyRequest], plans: Mapping[str, Plan]
) -> list[Outcome]:
    """Run the requested studies on the workers, and return their outcomes in the order of `requests`."""
    submit_task = _create_submitter(client)
    futures = []
    for request in requests:
        job_futures = [
            submit_task(_train_job, [request.name, request.parameters, job_index])
            for job_index, job in enumerate(plans[request.name].jobs)
            if job.needs_training
        ]
        futures.append(submit_task(run_study, list(request), job_futures))
    return [
        Outcome(request.name, None, f"FAILED. {result}") if isinstance(result, SubprocessError) else result
        for request, result in zip(requests, map(_wait_for_result, futures), strict=True)
    ]


def map_on_cluster(
    client: distributed.Client, function: Callable[..., Any], calls: Iterable[Sequence[Any]]
) -> list[Any]:
    """Call `function` on the workers with each argument list in `calls`. Return each result or `SubprocessError`."""
    submit_task = _create_submitter(client)
    futures = [submit_task(function, arguments) for arguments in calls]
    return [_wait_for_result(future) for future in futures]


def _create_submitter(client: distributed.Client) -> Callable[..., distributed.Future]:
    """Return a function that submits a task with this process's cache and studies, and relays its progress."""
    environment = {"PNEUMO_CACHE": str(get_cache_root())}
    if os.environ.get("PNEUMO_STUDIES"):
        environment["PNEUMO_STUDIES"] = str(get_studies_root())
    progress_topic = f"pneumo-progress-{client.id}"
    client.subscribe_topic(progress_topic, _print_progress_event)

    def submit_task(function: Callable[..., Any], arguments: Sequence[Any], dependencies: Sequence[Any] = ()) -> Any:
        return client.submit(_run_task, function, arguments, dependencies, environment, progress_topic, pure=False)

    return submit_task


def _validate_shared_paths(client: distributed.Client, shared_paths: Iterable[str]) -> None:
    cache_root = get_cache_root()
    cache_root.mkdir(parents=True, exist_ok=True)
    problems = []
    # A new file proves that a worker sees this cache, and not a local directory with the same path.
    with tempfile.NamedTemporaryFile(dir=cache_root, prefix=".shared-") as marker_file:
        labels = {marker_file.name: f"the cache, {cache_root}"} | {path: path for path in shared_paths}
        for path, label in labels.items():
            for worker_address, exists in client.run(os.path.exists, path).items():
                if not exists:
                    problems.append(f"{worker_address} cannot access {label}")
    if problems:
        raise InputError(
            f"The workers need the cache, the images and --out at the same paths as here:{format_items(problems)}"
        )


def _print_progress_event(event: tuple[float, str]) -> None:
    _timestamp, text = event
    console.write(text)


def _wait_for_result(future: distributed.Future) -> Any:
    try:
        return future.result()
    except distributed.KilledWorker:
        return SubprocessError("Every worker that ran one of the study's tasks died.")


def _run_task(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    dependency_results: Sequence[Any],
    environment: Mapping[str, str],
    progress_topic: str,
) -> Any:
    """Return the result of `function`, or the `SubprocessError` of this task or of a dependency.

    The function runs in a child process, so that tasks do not share Keras's global random state. An error is returned
    rather than raised, because Dask would cancel the study's other jobs.
    """
    for result in dependency_results:
        if isinstance(result, SubprocessError):
            return result
    worker = distributed.get_worker()

    def write_progress(text: str) -> None:
        console.write(text)
        worker.log_event(progress_topic, text)

    # Dask starts its workers as daemonic processes, which `multiprocessing` forbids to have children.
    multiprocessing.current_process().daemon = False
    try:
        return run_in_subprocess(function, *arguments, environment=environment, write_progress=write_progress)
    except SubprocessError as error:
        return SubprocessError(str(error))


def _train_job(study_name: str, parameters: dict[str, Any], job_index: int) -> None:
    from pneumo_keras.training import fit

    jobs = find_study(study_name).build_jobs(**parameters)
    fit(jobs[job_index])
