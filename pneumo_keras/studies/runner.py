"""Execute a study's notebook with papermill, and publish its report."""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode

from pneumo_keras.messages import STAGING_DIRECTORY_VARIABLE, InputError, format_duration, format_error
from pneumo_keras.native_logs import get_logging_environment, read_log_tail
from pneumo_keras.progress import relay_progress
from pneumo_keras.reporting.claim_tables import format_verdict_counts
from pneumo_keras.reporting.render import render_report
from pneumo_keras.storage.atomic_write import acquire_lock, remove_path
from pneumo_keras.storage.csv_io import read_csv
from pneumo_keras.storage.output_directory import list_output_directories, publish_output
from pneumo_keras.storage.output_metadata import REPORT, read_metadata, write_metadata
from pneumo_keras.studies import kernel_extension
from pneumo_keras.studies.discovery import find_study
from pneumo_keras.studies.scoreboard import write_scoreboard
from pneumo_keras.studies.study import PATH_PARAMETERS, Study

logger = logging.getLogger(__name__)
logging.getLogger("papermill").setLevel(logging.CRITICAL)  # the runner reports failures itself

NOTEBOOK_FILE_NAME = "report.ipynb"
MAX_CONCURRENT_STUDIES = 2


@dataclass(frozen=True)
class Outcome:
    """The result of running one study.

    Attributes:
        study: The name of the study.
        report: The directory of its report, or None if it failed.
        summary: The verdict counts, the reason for giving no verdicts, or the error message.
    """

    study: str
    report: Path | None
    summary: str


class StudyRequest(NamedTuple):
    """The arguments of one `run_study` call."""

    name: str
    parameters: dict[str, Any]
    output_directory: Path
    defer_scoreboard: bool = False


def run_study(name: str, parameters: dict[str, Any], output_directory: Path, defer_scoreboard: bool = False) -> Outcome:
    """Execute a study's notebook and publish its report in `output_directory`. A failure is returned, not raised."""
    logger.info(f"{name}: running the notebook")
    start_time = time.monotonic()
    study = find_study(name)
    staging_directory = output_directory / f".unfinished-{name}"
    with acquire_lock(output_directory / name):
        try:
            metadata = _stage_report(study, parameters, staging_directory)
            report_directory = publish_report(staging_directory, output_directory / name, defer_scoreboard)
        except (RuntimeError, InputError, OSError) as error:
            summary = f"FAILED. {format_error(error)}"
            notebook_path = staging_directory / NOTEBOOK_FILE_NAME
            if notebook_path.exists():
                summary += f"\nThe traceback is in {notebook_path}"
            return Outcome(name, None, summary)
    logger.info(f"{name}: finished in {format_duration(time.monotonic() - start_time)}")
    return Outcome(name, report_directory, _summarize_report(study, report_directory, metadata))


def run_studies_concurrently(requests: Sequence[StudyRequest]) -> list[Outcome]:
    """Run up to `MAX_CONCURRENT_STUDIES` studies at a time, and return their outcomes in the order of `requests`."""
    thread_count = min(MAX_CONCURRENT_STUDIES, os.cpu_count() or 1)
    with ThreadPool(thread_count) as pool:  # a ThreadPoolExecutor would wait for its threads after Ctrl-C
        return pool.starmap(run_study, requests, chunksize=1)


def write_scoreboards(*output_directories: Path) -> None:
    """Write the scoreboard of the reports in each directory."""
    for output_directory in set(output_directories):
        write_scoreboard(output_directory)


def execute_notebook(
    study: Study, notebook: NotebookNode, parameters: dict[str, Any], staging_directory: Path | None
) -> NotebookNode:
    """Execute `notebook` in a new kernel, and return it with its outputs.

    Args:
        study: The study whose notebooks directory is the kernel's working directory.
        notebook: The cells to execute.
        parameters: The values that papermill injects.
        staging_directory: The staging directory, which receives the records or, after a failure, the notebook with its
            traceback. With None, the notebook behaves as in Jupyter and writes nothing.

    Raises:
        RuntimeError: If a cell fails or the kernel dies.
    """
    with tempfile.TemporaryDirectory() as directory, relay_progress() as progress_environment:
        # papermill expands braces in a path, so it never receives a path of the user's.
        notebook_path = Path(directory, NOTEBOOK_FILE_NAME)
        log_path = Path(directory, "kernel.log")
        error_path = Path(directory, "error.txt")
        environment = {
            **os.environ,
            **get_logging_environment(),
            **progress_environment,
            STAGING_DIRECTORY_VARIABLE: str(staging_directory or ""),
            kernel_extension.ERROR_FILE_VARIABLE: str(error_path),
        }
        nbformat.write(notebook, notebook_path)
        try:
            return papermill.execute_notebook(
                notebook_path,
                notebook_path,
                parameters,
                kernel_name="python3",
                language="python",
                # The kernel's working directory. papermill's `cwd` would change that of every thread in this process.
                resources={"metadata": {"path": str(study.source.parent)}},
                extra_arguments=[f"--ext={kernel_extension.__name__}", "--HistoryManager.enabled=False"],
                kernel_manager_class=_create_kernel_manager_class(environment, log_path),
                progress_bar=False,
                request_save_on_cell_execute=False,
            )
        except papermill.PapermillExecutionError as error:
            if staging_directory:
                shutil.copyfile(notebook_path, staging_directory / NOTEBOOK_FILE_NAME)
            if error_path.exists():
                raise RuntimeError(error_path.read_text(encoding="utf-8")) from error
            raise RuntimeError(f"{error.ename}: {error.evalue}{read_log_tail(log_path)}") from error
        except DeadKernelError as error:
            message = "The kernel died: it crashed, was killed, or ran out of memory."
            raise RuntimeError(message + read_log_tail(log_path)) from error


def _create_kernel_manager_class(environment: dict[str, str], log_path: Path) -> type[AsyncKernelManager]:
    """Return a manager whose kernel runs on this interpreter, whichever kernel is installed as "python3"."""

    class BatchKernelManager(AsyncKernelManager):
        def __init__(self, **options: Any) -> None:
            super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            with log_path.open("ab") as log_file:
                await super().start_kernel(stderr=log_file, env=environment, **options)

    return BatchKernelManager


def _stage_report(study: Study, parameters: dict[str, Any], staging_directory: Path) -> dict[str, Any]:
    """Write the study's complete report to `staging_directory`, and return its metadata."""
    remove_path(staging_directory)
    staging_directory.mkdir()
    notebook = study.read_notebook()
    notebook.cells = [cell for cell in notebook.cells if "interactive" not in cell.metadata.get("tags", ())]
    notebook = execute_notebook(study, notebook, parameters, staging_directory)
    return render_staged_report(notebook, study.defaults | parameters, staging_directory)


def render_staged_report(
    notebook: NotebookNode, parameters: Mapping[str, Any], staging_directory: Path
) -> dict[str, Any]:
    """Add the pages of an executed `notebook` to the records in `staging_directory`, and return their metadata."""
    metadata = read_metadata(staging_directory)
    if not metadata:
        raise RuntimeError("The notebook never called report.save().")
    public_parameters = {name: value for name, value in parameters.items() if name not in PATH_PARAMETERS}
    metadata.setdefault("parameters", public_parameters)
    render_report(notebook, staging_directory, metadata)
    write_metadata(staging_directory, REPORT, metadata)
    return metadata


def publish_report(staging_directory: Path, target_directory: Path, defer_scoreboard: bool = False) -> Path:
    """Publish a staged report and return its directory. With `defer_scoreboard`, the caller writes the scoreboard."""
    with acquire_lock(target_directory.parent / "scoreboard"):
        report_directory = publish_output(staging_directory, target_directory, REPORT)
        if defer_scoreboard:
            return report_directory
        changed_directories = [report_directory]
        if report_directory == target_directory:  # the previous report may have moved to an archive directory
            changed_directories = list_output_directories(target_directory)
        write_scoreboards(*(directory.parent for directory in changed_directories))
    return report_directory


def _summarize_report(study: Study, report_directory: Path, metadata: Mapping[str, Any]) -> str:
    if metadata["caveat"]:
        return f"no verdicts. {metadata['caveat']}"
    summary = format_verdict_counts(study.claims, read_csv(report_directory / "findings.csv"))
    return f"{summary}; {metadata['agreement']}" if metadata["agreement"] else summary
