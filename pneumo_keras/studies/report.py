"""`Report`, the interface between a study's notebook and its records, verdicts and saved report."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pneumo_keras.data import Dataset
from pneumo_keras.evaluation import interval_table
from pneumo_keras.messages import is_interactive_notebook
from pneumo_keras.native_logs import capture_native_log
from pneumo_keras.reporting.provenance import format_dataset_name
from pneumo_keras.reporting.records import Records
from pneumo_keras.reporting.tables import format_cells
from pneumo_keras.studies import report_display
from pneumo_keras.studies.discovery import find_current_study
from pneumo_keras.studies.report_state import create_report_state
from pneumo_keras.studies.report_storage import publish_records, save_report
from pneumo_keras.studies.report_training import RunEvaluator, Tables, reset_records, train_jobs
from pneumo_keras.studies.report_verdicts import judge_claims
from pneumo_keras.studies.results import Results
from pneumo_keras.studies.study import Study

if TYPE_CHECKING:
    from pneumo_keras.training import Job


class Report:
    """The records and verdicts of one execution of a study's notebook.

    A notebook calls `train` or `compute` to obtain its records, and then `judge`, `conclude` and `save`. The
    constructor displays a banner that describes the data.

    Args:
        name: The study's name, such as "small-cnn".
        source: The study's dataset, or the `Results` that a summary study compares. With the "recorded" dataset,
            the reference records are loaded and nothing is trained.
        quick: Whether the notebook shortened its recipe. A quick run gets no verdicts.
        **dataset_paths: The paths of further datasets by role, such as `external`. None is ignored.

    Raises:
        InputError: If the study is unknown, or if `source` is recorded and either the study has no records or a
            further dataset is given.
    """

    def __init__(self, name: str, source: Dataset | Results, quick: bool = False, **dataset_paths: str | None) -> None:
        if is_interactive_notebook():
            capture_native_log()
            warnings.filterwarnings("ignore", "IProgress not found")  # tqdm warns if ipywidgets is not installed
        self._state = create_report_state(find_current_study(name), source, quick, dataset_paths)
        report_display.display_banner(self._state)

    @property
    def study(self) -> Study:
        """The study, with its claims and assumptions."""
        return self._state.study

    @property
    def records(self) -> Records:
        """The current records."""
        return self._state.records

    @property
    def run_type(self) -> str:
        """One of "full", "partial", "edited", "quick" and "demo". Only a full run gets verdicts."""
        return self._state.run_type

    @property
    def is_resized(self) -> bool:
        """Whether the records come from a resized copy of the images, which can differ between studies."""
        return replace(self._state.dataset, manifest=self.records.images).is_resized

    @property
    def originals(self) -> Dataset | None:
        """The recorded manifest of the full-size files as a dataset without pixels, or None if there is none."""
        manifest = self.records.tables.get("originals")
        if manifest is None:
            return None
        return replace(self._state.dataset, manifest=manifest, is_recorded=True)

    @property
    def external_name(self) -> str:
        """The name of the external dataset, which identifies no patient, or an empty string if there is none."""
        metadata = self._state.dataset_metadata.get("external")
        return format_dataset_name(metadata) if metadata else ""

    @property
    def examples_caption(self) -> str:
        """The caption for the images that `examples` returns."""
        return report_display.get_examples_caption(self._state)

    def examples(self, image_size: int) -> np.ndarray:
        """Return three images of each class, or the two class means if the output may be shared.

        Args:
            image_size: The height and width in pixels.

        Returns:
            Grayscale uint8 images of shape (6, image_size, image_size) or (2, image_size, image_size), with the
            normal class first.
        """
        return report_display.load_examples(self._state, image_size)

    def require(self, condition: bool, reason: str) -> None:
        """Withhold all verdicts unless `condition` holds. Recorded results and demo runs ignore this call.

        Args:
            condition: A precondition of the verdicts, such as that the images are the paper's.
            reason: The sentence, without a final period, that the report shows if `condition` is false.
        """
        state = self._state
        if condition or state.is_recorded or state.run_type == "demo" or reason in state.unmet_requirements:
            return
        state.unmet_requirements.append(reason)
        report_display.display_caveat(reason)

    def train(self, jobs: Sequence["Job"], evaluate_run: RunEvaluator | None = None) -> Records:
        """Train each job that has no record yet. With the recorded dataset, only load the records.

        Args:
            jobs: The study's jobs. The split of the first is the main split, whose runs are also scored on the
                external dataset.
            evaluate_run: A function of the first job's run and the external dataset (or None) that returns further
                tables by name.

        Returns:
            The records, with the tables `models`, `history` and `predictions`. Those of an earlier call are cleared.

        Raises:
            InputError: If the jobs use another dataset than the report, if two jobs with one name and split have
                different recipes, or if the dataset is recorded and a recipe differs from the recorded one.
        """
        train_jobs(self._state, jobs, evaluate_run)
        report_display.display_origin(self._state)
        return self.records

    def compute(self, experiment: Callable[..., Tables], *arguments: Any) -> Records:
        """Run a short experiment that needs no `Job`. With the recorded dataset, only load the records.

        Args:
            experiment: A function that returns tables by name.
            *arguments: The arguments of `experiment`.

        Returns:
            The records, with the experiment's tables. Those of an earlier call are cleared.

        Raises:
            InputError: If the dataset is recorded and `experiment` differs from the recorded one.
        """
        reset_records(self._state, functions={"experiment": experiment})
        if not self._state.is_recorded:
            self.keep(**experiment(*arguments))
        report_display.display_origin(self._state)
        return self.records

    def keep(self, **tables: pd.DataFrame) -> None:
        """Add tables to the records.

        Args:
            **tables: The tables by name. `save` writes each to `NAME.csv`.
        """
        for name, table in tables.items():
            self.records.set_table(name, table)

    def heat_maps(self) -> None:
        """Display each main model's mean Grad-CAM map for each class."""
        report_display.display_heat_maps(self._state)

    def score_external_by_view(self) -> pd.DataFrame | None:
        """Score each main model on the external images of each radiographic view that has both classes.

        Returns:
            The formatted scores with one row per model and view, or None without external predictions or views.
        """
        manifest = self.records.tables.get("external")
        predictions = self.records.select("predictions", subset="external", role="main")
        if manifest is None or "view" not in manifest or predictions.empty:
            return None
        predictions = predictions.merge(manifest[["image", "view"]].dropna(), on="image")
        has_both_classes = predictions.groupby("view").label.transform("nunique") == 2
        predictions = predictions[has_both_classes].sort_values(["model", "view"])
        return format_cells(interval_table(predictions, ["model", "view"]))

    def judge(self, measured: Mapping[str, float | str], remarks: Mapping[str, str] | None = None) -> None:
        """Compute and display a verdict on each claim, and add them to the records as `findings`.

        A saved report shows only the headline claims at this position, and every claim in its appendix.

        Args:
            measured: For each claim that is not computed from predictions, by name, the measured value or the reason
                why there is none.
            remarks: By model name, a sentence to append to each verdict on that model, such as how the inputs differ
                from the authors'.
        """
        judge_claims(self._state, measured, remarks)
        report_display.display_verdicts(self._state)

    def conclude(self, markdown: str, headline: str = "") -> None:
        """Display the study's conclusion, which is the abstract of the saved report.

        Args:
            markdown: The conclusion, in a few sentences.
            headline: One sentence on why the headline claim got its verdict. It precedes the conclusion, and is shown
                in the scoreboard's table of papers.
        """
        self._state.conclusion = markdown
        self._state.headline = headline
        report_display.display_conclusion(self._state)

    def save(self) -> None:
        """Write the records if a `pneumo` command runs the notebook, or if its parameter `output_directory` is set."""
        if self._state.staging_directory:
            save_report(self._state, self._state.staging_directory)
        elif self._state.output_directory:
            publish_records(self._state, self._state.output_directory)
