"""The report of a sweep or a cross-validation, which is computed from its records."""

from pathlib import Path

import pandas as pd

from pneumo_keras.evaluation.metrics import HEADLINE_METRICS, score_groups
from pneumo_keras.evaluation.plots import MEASURED_COLOR, Plot, create_axes
from pneumo_keras.reporting.page import convert_markdown_to_html, render_page
from pneumo_keras.reporting.provenance import format_dataset_name
from pneumo_keras.reporting.records import Records
from pneumo_keras.reporting.run_table import (
    build_parameter_table,
    format_parameters,
    list_differing_columns,
    score_runs,
)
from pneumo_keras.reporting.tables import format_cells
from pneumo_keras.reporting.templating import render_template
from pneumo_keras.storage.atomic_write import acquire_lock
from pneumo_keras.storage.output_directory import PRIVACY_NOTICE, create_staging_directory, mark_private, publish_output
from pneumo_keras.storage.output_metadata import REPORT, write_metadata

EXPERIMENTS_DIRECTORY_NAME = "experiments"
PLOT_FILE_NAME = "sweep.png"
CAVEAT_BY_RUN_TYPE = {
    "demo": "These results are on synthetic images, and say nothing about real radiographs.",
    "quick": "These are quick runs, with a shortened recipe.",
}


def publish_experiment(records: Records, directory: Path) -> str:
    """Write the records of an experiment and its pages to `directory`, and return its results as plain text."""
    metadata = records.provenance
    parameters = build_parameter_table(records).groupby(records.models.configuration).first()
    swept = parameters[list_differing_columns(parameters)]
    results = {}
    if len(parameters) > 1 or not metadata["folds"]:
        results["ranking"] = rank_configurations(records)
    if metadata["folds"]:
        results["folds"] = score_folds(records)
    results = {name: _insert_parameters(table, swept) for name, table in results.items()}
    records.tables |= results
    figures = {PLOT_FILE_NAME: plot_sweep(results["ranking"], list(swept)).to_png()} if len(swept.columns) else {}

    title = f"{'Sweep' if 'ranking' in results else 'Cross-validation'} of {metadata['study']}"
    tables = {name: _format_results(table, list(swept)) for name, table in results.items()}
    caveat = CAVEAT_BY_RUN_TYPE.get(metadata["kind"], "")
    markdown = render_template(
        "experiment.md.j2",
        title=title,
        metadata=metadata,
        caveat=caveat,
        privacy_notice=PRIVACY_NOTICE,
        datasets={role: format_dataset_name(entry) for role, entry in metadata["data"].items()},
        runs=records.models,
        fixed_parameters=format_parameters(parameters.drop(columns=list(swept)).iloc[0].to_dict()),
        tables=tables,
        figures=figures,
    )
    file_names = [*(f"{name}.csv" for name in sorted(records.tables)), REPORT.metadata_file]
    page = render_page(title, convert_markdown_to_html(markdown), figures=figures, file_names=file_names)
    with acquire_lock(directory), create_staging_directory(directory) as staging_directory:
        records.write(staging_directory)
        (staging_directory / "README.md").write_text(markdown, encoding="utf-8")
        (staging_directory / "report.html").write_text(page, encoding="utf-8")
        for name, image in figures.items():
            (staging_directory / name).write_bytes(image)
        if metadata["private"]:
            mark_private(staging_directory)
        write_metadata(staging_directory, REPORT, metadata)
        publish_output(staging_directory, directory, REPORT)
    return "\n".join([f"no verdicts. {caveat}".strip(), *(table.to_string(index=False) for table in tables.values())])


def rank_configurations(records: Records) -> pd.DataFrame:
    """Return the mean scores of each configuration and model, ranked by validation AUC and then validation accuracy."""
    groups = score_runs(records).groupby([records.models.configuration, records.models.model])
    ranking = groups.size().to_frame("runs").join(groups.mean())
    # Rounding keeps floating-point error from breaking a tie.
    validation_scores = ranking[["validation_auc", "validation_accuracy"]].round(10).apply(tuple, axis=1)
    ranking.insert(0, "rank", validation_scores.rank(method="min", ascending=False).astype(int))
    return ranking.sort_values("rank", kind="stable").reset_index()


def score_folds(records: Records) -> pd.DataFrame:
    """Return the test scores of each fold, followed by those of the pooled out-of-fold predictions of its seed."""
    predictions = records.select("predictions", subset="test")
    predictions = pd.concat([predictions, predictions.assign(split="pooled")], ignore_index=True)
    key_columns = ["configuration", "model", "seed", "split"]
    image_counts = predictions.groupby(key_columns, sort=False).size().reset_index(name="images")
    scores = image_counts.merge(score_groups(predictions, key_columns, *HEADLINE_METRICS))
    return scores.sort_values(key_columns[:-1], kind="stable", ignore_index=True)


def plot_sweep(ranking: pd.DataFrame, parameter_names: list[str]) -> Plot:
    """Plot the validation AUC against each parameter, with a line through the rows that differ only in that one."""
    figure, axes = create_axes(len(parameter_names), width=5.4 if len(parameter_names) == 1 else 2.7)
    for ax, name in zip(axes, parameter_names, strict=True):
        values = pd.Index(sorted(ranking[name].unique(), key=lambda value: (isinstance(value, str), value)), object)
        points = ranking.assign(**{name: values.get_indexer(ranking[name])}).sort_values(name)
        other_columns = [column for column in ["model", *parameter_names] if column != name]
        for _, line in points.groupby(other_columns, sort=False):
            ax.plot(line[name], line.validation_auc, "o-", color=MEASURED_COLOR)
        ax.set_xticks(range(len(values)), map(str, values), rotation=30, ha="right", parse_math=False)
        ax.set(xlabel=name, ylabel="Validation AUC")
    return figure


def _insert_parameters(table: pd.DataFrame, parameters: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with the parameters of each row's configuration as its first columns."""
    return parameters.loc[table.configuration].reset_index(drop=True).join(table)


def _format_results(table: pd.DataFrame, parameter_names: list[str]) -> pd.DataFrame:
    """Return the cells as text, with every digit of each parameter."""
    return format_cells(table.drop(columns="configuration").astype(dict.fromkeys(parameter_names, str)), ".4f")
