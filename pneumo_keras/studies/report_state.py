"""The state of a `Report`, and the run type and metadata that follow from it."""

import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pneumo_keras.data import Dataset, load_dataset
from pneumo_keras.data.manifest import get_recorded_columns
from pneumo_keras.messages import STAGING_DIRECTORY_VARIABLE
from pneumo_keras.paths import REFERENCE_REPORTS_DIRECTORY
from pneumo_keras.reporting.provenance import describe_dataset
from pneumo_keras.reporting.records import MissingRecordsError, Records
from pneumo_keras.storage.output_directory import validate_output_directory
from pneumo_keras.storage.output_metadata import REPORT, read_metadata
from pneumo_keras.studies.parameters import parse_parameters
from pneumo_keras.studies.results import Results
from pneumo_keras.studies.study import Study

logger = logging.getLogger(__name__)

CAVEAT_BY_RUN_TYPE = {
    "demo": "Demo run on synthetic images",
    "quick": "Quick run with a shortened recipe",
    "edited": "Edited run: its recipe differs from the study's pinned recipe",
}


@dataclass
class ReportState:
    """The inputs of one execution of a notebook, and the results that it has produced so far."""

    study: Study
    source: Dataset | Results
    quick: bool
    staging_directory: Path | None = None  # set only if a `pneumo` command runs the notebook
    output_directory: Path | None = None  # that command's --out, or else the notebook's parameter
    start_time: float = field(default_factory=time.perf_counter)
    parameters: dict[str, Any] = field(default_factory=dict)
    datasets: dict[str, Dataset] = field(default_factory=dict)  # by role, such as "data" or "external"
    records: Records = field(default_factory=Records)
    recorded_metadata: dict[str, Any] = field(default_factory=dict)  # empty unless the results are loaded
    recipe_fingerprints: dict[str, Any] = field(default_factory=dict)
    unmet_requirements: list[str] = field(default_factory=list)
    run_counts: Counter[str] = field(default_factory=Counter)  # by origin, such as "newly trained"
    headline: str = ""
    conclusion: str = ""
    headline_verdicts: str = ""  # the Markdown table that opens the report
    verdict_summary: str = ""
    verdicts: str = ""  # the Markdown tables of all claims
    reference_agreement: str = ""

    @property
    def is_recorded(self) -> bool:
        """Whether the results are loaded from existing reports, so that nothing is trained."""
        return bool(self.recorded_metadata)

    @property
    def dataset(self) -> Dataset:
        """The main dataset. A summary study has none."""
        assert isinstance(self.source, Dataset)
        return self.source

    @property
    def previous_metadata(self) -> dict[str, Any]:
        """The metadata of the report whose records are loaded or extended, if there is one."""
        return self.recorded_metadata or self.records.provenance

    @property
    def recorded_version(self) -> int | str:
        """The recipe version of the recorded results. For new results it is the study's."""
        return self.recorded_metadata.get("work", {}).get("recipe_version", self.study.recipe_version)

    @property
    def run_type(self) -> str:
        """The run type, which is "full" only for the pinned recipe with every requirement met."""
        if self.is_recorded:
            return self.recorded_metadata["kind"]
        if any(dataset.is_demo for dataset in self.datasets.values()):
            return "demo"
        if self.quick:
            return "quick"
        if self.recipe_fingerprints.get("edited"):
            return "edited"
        return "partial" if self.unmet_requirements else "full"

    @property
    def caveat(self) -> str:
        """The reasons why verdicts are withheld. A full run has none."""
        if self.is_recorded:
            return self.recorded_metadata["caveat"]
        reasons = list(self.unmet_requirements)
        if self.run_type in CAVEAT_BY_RUN_TYPE:
            reasons.insert(0, CAVEAT_BY_RUN_TYPE[self.run_type])
        return ". ".join(reasons)

    @property
    def input_fingerprints(self) -> dict[str, Any]:
        """The fingerprints of the datasets and recipes, which decide whether two reports can be merged."""
        return {role: dataset.fingerprint for role, dataset in self.datasets.items()} | self.recipe_fingerprints

    @property
    def dataset_metadata(self) -> dict[str, Any]:
        """The description of each dataset by role, including those that only the previous report used."""
        descriptions = {role: describe_dataset(dataset) for role, dataset in self.datasets.items()}
        return self.previous_metadata.get("data", {}) | descriptions

    @property
    def is_private(self) -> bool:
        """Whether the records list the file names of a dataset that is not public."""
        previous = self.previous_metadata
        if previous.get("private"):
            return True
        # A previous report that is marked as not private has already disclosed the file names of its datasets.
        disclosed = [entry["fingerprint"] for entry in previous["data"].values()] if "private" in previous else []
        return not all(dataset.is_public or dataset.fingerprint in disclosed for dataset in self.datasets.values())

    @property
    def is_reference(self) -> bool:
        """Whether the records are the reference results, or are being written to their directory."""
        if self.output_directory and self.output_directory.resolve() == REFERENCE_REPORTS_DIRECTORY.resolve():
            return True
        return self.previous_metadata.get("the_kits", False)

    def record_manifests(self) -> None:
        """Add each dataset's manifest to the records."""
        for role, dataset in self.datasets.items():
            self.records.set_table("images" if role == "data" else role, get_recorded_columns(dataset.manifest))


def create_report_state(
    study: Study, source: Dataset | Results, quick: bool, dataset_paths: Mapping[str, str | None]
) -> ReportState:
    """Load the further datasets or the recorded results, and read the notebook's parameters."""
    state = ReportState(study, source, quick)
    state.parameters = _read_parameters(study, source, quick)
    if staging_directory := os.environ.get(STAGING_DIRECTORY_VARIABLE):
        state.staging_directory = Path(staging_directory)
        state.output_directory = state.staging_directory.parent
    elif output_directory := state.parameters.get("output_directory"):
        if isinstance(source, Dataset) and source.is_recorded:
            raise MissingRecordsError('`output_directory` is for new records. Set `data` to images, or to "demo".')
        state.output_directory = Path(str(output_directory)).expanduser().absolute()
        validate_output_directory(state.output_directory / study.name, REPORT)
        state.output_directory.mkdir(parents=True, exist_ok=True)
    state.datasets = {role: load_dataset(path) for role, path in dataset_paths.items() if path}
    if isinstance(source, Results):
        state.recorded_metadata = source.metadata
    elif source.is_recorded:
        if state.datasets:
            raise MissingRecordsError(
                f"`{min(state.datasets)}` is used only in training. Also set `data` to a directory of images."
            )
        state.records = read_recorded_results(study, source)
        state.recorded_metadata = state.records.provenance
    else:
        state.datasets = {"data": source} | state.datasets
        state.record_manifests()
        logger.warning(source.load_summary)
    return state


def read_recorded_results(study: Study, dataset: Dataset) -> Records:
    """Read the report that `dataset` was loaded from if it belongs to `study`, and otherwise the reference report."""
    if read_metadata(dataset.root).get("study") == study.name:
        return Records.read(dataset.root)
    directory = REFERENCE_REPORTS_DIRECTORY / study.name
    if not read_metadata(directory):
        raise MissingRecordsError(
            f'There are no reference records of {study.name}. Set `data` to a directory of images, or to "demo".'
        )
    return Records.read(directory)


def _read_parameters(study: Study, source: Dataset | Results, quick: bool) -> dict[str, Any]:
    """Return the parameters of the running notebook or script. Outside one, return the defaults."""
    namespace = vars(sys.modules["__main__"])
    if study.defaults.keys() - {"output_directory"} <= namespace.keys():  # a notebook of 0.7.0 lacks that parameter
        return parse_parameters(study, namespace) | {"quick": quick}
    if isinstance(source, Results):
        return {}
    data_parameters = dict(source.load_arguments) or {"data": "recorded"}
    return study.defaults | data_parameters | {"quick": quick}
