"""The table of recorded runs, with a column for each parameter that differs between them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from pneumo_keras.evaluation.metrics import HEADLINE_METRICS, score
from pneumo_keras.evaluation.predictions import RUN_COLUMNS
from pneumo_keras.reporting.records import Records

IDENTITY_COLUMNS = ["id", "study", "run_type", "data", *RUN_COLUMNS]
SCORE_COLUMNS = {
    f"{subset}_{metric}": (subset, metric)
    for subset in ("validation", "test", "external")
    for metric in ("accuracy", "auc")
}
# The other columns of the tables that show parameters.
RESERVED_COLUMNS = {*IDENTITY_COLUMNS, *SCORE_COLUMNS, *HEADLINE_METRICS, "configuration", "rank", "runs", "images"}


def format_parameters(parameters: Mapping[str, Any]) -> str:
    """Return text such as "batch_size=16 epochs=3"."""
    return " ".join(f"{name}={_convert_to_scalar(value)}" for name, value in parameters.items())


def build_parameter_table(records: Records) -> pd.DataFrame:
    """Return the parameters of each row of `records.models`, with "default" for None."""
    rows = []
    for run in records.models.to_dict("records"):
        if pd.notna(run.get("study_parameters")):
            parameters = json.loads(run["study_parameters"])
        else:  # earlier releases stored only the parameters of a report's latest run
            parameters = records.provenance.get("parameters", {})
            parameters = {name: value for name, value in parameters.items() if name not in ("seeds", "quick")}
        if run.get("role") == "variation":  # its settings are the columns after `role`
            settings = list(run)[list(run).index("role") + 1 :]
            parameters |= {name: run[name] for name in settings if name in parameters and pd.notna(run[name])}
        rows.append({_get_column_name(name): _convert_to_scalar(value) for name, value in parameters.items()})
    return pd.DataFrame(rows, records.models.index, dtype=object)


def list_differing_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns that have several values, not counting missing ones."""
    return [name for name in table if table[name].nunique() > 1]


def score_runs(records: Records) -> pd.DataFrame:
    """Return the `SCORE_COLUMNS` of each row of `records.models`."""
    key_columns = [name for name in [*RUN_COLUMNS, "configuration"] if name in records.predictions]
    predictions = dict(iter(records.predictions.groupby([*key_columns, "subset"])))
    rows = [
        {
            column: score(predictions[*key, subset], metric)
            for column, (subset, metric) in SCORE_COLUMNS.items()
            if (*key, subset) in predictions
        }
        for key in records.models[key_columns].itertuples(index=False)
    ]
    return pd.DataFrame(rows, records.models.index)


def build_run_table(reports: Iterable[Records]) -> pd.DataFrame:
    """Return one row for each distinct run in `reports`, with its identity, differing parameters and scores."""
    identities, parameters, scores = [], [], []
    for records in reports:
        metadata = records.provenance
        runs = records.models.rename(columns={"run_id": "id"}).reindex(columns=["id", *RUN_COLUMNS])
        fingerprint = metadata["data"]["data"]["fingerprint"][:8]
        identities.append(runs.assign(study=metadata["study"], run_type=metadata["kind"], data=fingerprint))
        parameters.append(build_parameter_table(records))
        scores.append(score_runs(records))
    identity_table = pd.concat(identities, ignore_index=True)[IDENTITY_COLUMNS]
    if identity_table.data.nunique() == 1:
        identity_table = identity_table.drop(columns="data")
    parameter_table = pd.concat(parameters, ignore_index=True)
    parameter_table = parameter_table[list_differing_columns(parameter_table)].infer_objects()
    table = identity_table.join([parameter_table, pd.concat(scores, ignore_index=True)])
    return table.drop_duplicates(table.columns.drop("run_type"), ignore_index=True)


def _get_column_name(parameter_name: str) -> str:
    return f"{parameter_name} (parameter)" if parameter_name in RESERVED_COLUMNS else parameter_name


def _convert_to_scalar(value: Any) -> Any:
    if isinstance(value, list):
        return ",".join(map(str, value))
    if isinstance(value, Mapping):
        return str(value)
    return "default" if value is None else value
