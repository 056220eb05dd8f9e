"""Write a `Report`'s records and metadata."""

import logging
import shlex
import time
from pathlib import Path
from typing import Any

import nbformat
import numpy as np
from PIL import Image

from pneumo_keras.data import Dataset
from pneumo_keras.data.dataset import CLASS_MEANS_FILE_NAME
from pneumo_keras.environment import describe_machine, get_versions
from pneumo_keras.evaluation.predictions import RUN_COLUMNS
from pneumo_keras.storage.atomic_write import acquire_lock
from pneumo_keras.storage.output_directory import PRIVACY_NOTICE, create_staging_directory, mark_private
from pneumo_keras.storage.output_metadata import REPORT, write_metadata
from pneumo_keras.studies.plan import find_mergeable_records
from pneumo_keras.studies.report_display import format_banner
from pneumo_keras.studies.report_state import ReportState

logger = logging.getLogger(__name__)


def save_report(state: ReportState, directory: Path) -> None:
    """Write the tables, the class means and `provenance.json` to `directory`."""
    state.records.write(directory)
    if isinstance(state.source, Dataset):
        Image.fromarray(np.concatenate(state.source.class_means)).save(directory / CLASS_MEANS_FILE_NAME)
    if state.is_private:
        mark_private(directory)
    write_metadata(directory, REPORT, _build_metadata(state))


def publish_records(state: ReportState, output_directory: Path) -> None:
    """Publish the records of a notebook that no `pneumo` command runs, with a page that has only the conclusions."""
    from pneumo_keras.studies.runner import publish_report, render_staged_report  # imports papermill

    report_directory = output_directory / state.study.name
    with acquire_lock(report_directory), create_staging_directory(output_directory) as staging_directory:
        if state.study.role == "model":
            _merge_concurrent_runs(state, output_directory)
        save_report(state, staging_directory)
        render_staged_report(nbformat.v4.new_notebook(), state.parameters, staging_directory)
        report_directory = publish_report(staging_directory, report_directory)
    logger.info(f"Records: {report_directory}. `pneumo report --out {output_directory}` adds the figures to its page.")


def _merge_concurrent_runs(state: ReportState, output_directory: Path) -> None:
    """Add the runs that another process has recorded since `Report.train` read the records, which took no lock."""
    fingerprints = state.records.provenance.get("work", {}) | state.input_fingerprints
    stored = find_mergeable_records(output_directory, state.study, fingerprints)
    known_runs = state.records.models.set_index(RUN_COLUMNS).index
    for name, table in stored.tables.items():
        if name not in state.records.tables:
            state.records.set_table(name, table)
        elif name in ("models", "history", "predictions"):
            is_known = table.set_index(RUN_COLUMNS).index.isin(known_runs)
            if not is_known.all():
                state.records.append_rows(name, table[~is_known])
    state.records.provenance = stored.provenance or state.records.provenance


def _build_metadata(state: ReportState) -> dict[str, Any]:
    models = state.records.models
    weight_sources = set(models.reindex(columns=["weights"]).weights.dropna()) - {""}
    banner = f"> {format_banner(state)}"
    if state.is_private:
        banner += f" {PRIVACY_NOTICE}; this page is not."
    return {
        "versions": get_versions(),
        "hardware": describe_machine(),
        "wall_seconds": round(time.perf_counter() - state.start_time, 1),
        **state.recorded_metadata,  # recorded results keep the environment and the time of their original run
        "format": REPORT.format,
        "study": state.study.name,
        "title": state.study.title,
        "kind": state.run_type,
        "paper": state.study.paper,
        "caveat": state.caveat,
        "banner": banner,
        "conclusion": state.conclusion,
        "headline": state.headline,
        "headline_verdicts": state.headline_verdicts,
        "verdict_summary": state.verdict_summary,
        "verdicts": state.verdicts,
        "command": _format_command(state),
        "agreement": state.reference_agreement,
        "data": state.dataset_metadata,
        "private": state.is_private,
        "the_kits": state.is_reference,
        "work": state.previous_metadata.get("work", {}) | state.input_fingerprints,
        "weights": sorted(weight_sources),
        "training_seconds": round(float(models.training_seconds.sum()), 1),
    }


def _format_command(state: ReportState) -> str:
    """Return the `pneumo reproduce` command for the main runs of the records, with placeholders for local paths."""
    arguments = ["pneumo", "reproduce", state.study.name]
    if isinstance(state.source, Dataset):
        for role in state.dataset_metadata:
            arguments += [f"--{role}", "demo" if role == "data" and state.run_type == "demo" else "DIRECTORY"]
    if state.study.role == "model":
        seeds = sorted(set(state.records.models.seed))
        arguments += ["--seeds", ",".join(map(str, seeds))]
    if state.quick:
        arguments.append("--quick")
    for name, value in state.study.select_overrides(state.parameters).items():
        arguments += ["-p", name, ",".join(map(str, value)) if isinstance(value, list) else str(value)]
    return shlex.join(arguments)
