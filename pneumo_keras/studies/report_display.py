"""What a `Report` displays in its notebook: the banner, the origin of the results, and figures."""

import numpy as np
import pandas as pd
from IPython.display import Markdown, display
from PIL import Image

from pneumo_keras.evaluation import plots
from pneumo_keras.evaluation.captions import REPLACEMENT_KEY, display_figure
from pneumo_keras.messages import DISCLAIMER
from pneumo_keras.reporting.claim_tables import format_verdict_tables
from pneumo_keras.reporting.provenance import format_dataset_name
from pneumo_keras.reporting.tables import describe_accelerators, escape_markdown
from pneumo_keras.storage.migrations import UNKNOWN_VERSION
from pneumo_keras.studies.report_state import ReportState

APPENDIX_LINK = "The [appendix](#appendix-all-claims) lists every claim with its evidence."
HEAT_MAP_CAPTION = (
    "Each panel is the mean image of one class. Red regions raise the predicted probability of pneumonia on "
    "average, and blue regions lower it."
)


def _display_markdown(markdown: str, in_report: str = "") -> None:
    """Display `markdown` in the notebook. A saved report shows `in_report` in its place."""
    display(Markdown(markdown), metadata={REPLACEMENT_KEY: in_report})


def display_banner(state: ReportState) -> None:
    """Display the caveat and the banner, preceded by a notice if the results are recorded."""
    notice = "**Recorded results: nothing is trained or downloaded here.** " if state.is_recorded else ""
    caveat = f"{_format_caveat(state.caveat)} " if state.caveat else ""
    _display_markdown(f"> {notice}{caveat}{format_banner(state)}")


def display_caveat(caveat: str) -> None:
    """Display a reason why verdicts are withheld."""
    _display_markdown(f"> {_format_caveat(caveat)}")


def display_origin(state: ReportState) -> None:
    """Display whether the results are recorded, synthetic or newly trained. A report shows only the last two."""
    origin = _format_origin(state)
    _display_markdown(origin, in_report="" if state.is_recorded and state.run_type != "demo" else origin)


def display_verdicts(state: ReportState) -> None:
    """Display every verdict. A report shows only those on the headline claims here, and all in its appendix."""
    headline_claims = [claim for claim in state.study.claims if claim.headline]
    headline_tables = format_verdict_tables(headline_claims, state.records.findings)
    in_report = f"{headline_tables}\n\n{APPENDIX_LINK}".strip() if state.verdicts else ""
    _display_markdown(f"{state.verdict_summary}\n\n{state.verdicts}", in_report)


def display_conclusion(state: ReportState) -> None:
    """Display the origin of the results, the headline and the conclusion, which a report has in its abstract."""
    conclusion = f"{state.headline} {state.conclusion}".strip()
    _display_markdown(f"{_format_origin(state)}\n\n{conclusion}")


def format_banner(state: ReportState) -> str:
    """Return Markdown for the datasets, the recipe version, the accelerators and the disclaimer."""
    sentences = []
    for role, metadata in state.dataset_metadata.items():
        sentences.append(f"{role.title()}: {format_dataset_name(metadata)}.")
        if "labels" in metadata:
            sentences.append(f"{escape_markdown(metadata['labels'])}.")
    if state.recorded_version == UNKNOWN_VERSION:
        sentences.append("**Recorded by release 0.5.1 or earlier, with no recipe version.**")
    elif state.recorded_version != state.study.recipe_version:
        sentences.append(
            f"**Recorded with recipe version {state.recorded_version}; "
            f"the notebook shows version {state.study.recipe_version}.**"
        )
    if devices := describe_accelerators(state.records.tables.get("models", pd.DataFrame())):
        sentences.append(f"Trained on: {devices}.")
    return " ".join([*sentences, DISCLAIMER])


def _format_caveat(caveat: str) -> str:
    return f"**{escape_markdown(caveat)}.** No verdicts are given."


def _format_origin(state: ReportState) -> str:
    if state.is_recorded:
        qualifier = " on synthetic images" if state.run_type == "demo" else ""
        return f"*Recorded results{qualifier}: nothing was trained here.*"
    counts = ", ".join(f"{count} {origin}" for origin, count in state.run_counts.items())
    runs = f"Runs: {counts}" if counts else "Newly computed"
    if state.run_type == "demo":
        return f"*Results on synthetic images, which say nothing about real radiographs. {runs}.*"
    return f"*Results on {state.dataset.description}. {runs}.*"


def _uses_class_means(state: ReportState) -> bool:
    """Return whether the examples are class means. A saved report may be shared, so it shows no single radiograph."""
    return state.dataset.is_recorded or state.staging_directory is not None


def get_examples_caption(state: ReportState) -> str:
    """Return the caption for the result of `load_examples`."""
    return "The mean image of each class" if _uses_class_means(state) else "Three images of each class"


def load_examples(state: ReportState, image_size: int) -> np.ndarray:
    """Return the class means or three images of each class, with the normal class first."""
    dataset = state.dataset
    if _uses_class_means(state):
        size = (image_size, image_size)
        return np.array([Image.fromarray(mean).resize(size, Image.Resampling.BILINEAR) for mean in dataset.class_means])
    sample = dataset.manifest.groupby("label").sample(3, replace=True, random_state=0)
    return dataset.pixels(image_size)[sample.index.to_numpy()]


def display_heat_maps(state: ReportState) -> None:
    """Display each main model's mean Grad-CAM maps, or the stored figure if the records have no table of them."""
    records = state.records
    for model in records.select("models", role="main").model.unique():
        figure_name = f"grad-cam-{model}"
        title = f"Mean Grad-CAM maps of {model}"
        heat_maps = records.select("heat_maps", model=model)
        if not heat_maps.empty:
            figure = plots.mean_heat_maps(state.dataset.class_means, heat_maps)
            display(figure.titled(figure_name, f"{title}, seed {heat_maps.seed.min()}", HEAT_MAP_CAPTION))
        elif records.directory:
            path = records.directory / "figures" / f"{figure_name}.png"
            if path.exists():
                display_figure(path.read_bytes(), 600, figure_name, f"{title}, first seed", HEAT_MAP_CAPTION)
