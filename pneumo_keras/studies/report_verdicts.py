"""Judge a study's claims from a `Report`'s records, and compare the findings with the reference results."""

from collections.abc import Mapping

import pandas as pd

from pneumo_keras.evaluation.intervals import MIN_SEEDS
from pneumo_keras.evaluation.verdicts import Grid, compute_findings, withhold_bound_verdicts
from pneumo_keras.paths import REFERENCE_REPORTS_DIRECTORY
from pneumo_keras.reporting.claim_tables import (
    build_reference_table,
    format_headline_verdicts,
    format_verdict_summary,
    format_verdict_tables,
)
from pneumo_keras.reporting.tables import format_markdown_table
from pneumo_keras.storage.csv_io import read_csv
from pneumo_keras.studies.report_state import ReportState


def judge_claims(state: ReportState, measured: Mapping[str, float | str], remarks: Mapping[str, str] | None) -> None:
    """Set the `findings` table of `state`, and the Markdown that presents it."""
    records = state.records
    claims = state.study.claims
    predictions = pd.concat([records.predictions, records.tables.get("released_predictions")])
    withheld_reason = f"{state.caveat}." if state.caveat else ""
    grid = Grid(state.study.grid, records.models)
    findings = compute_findings(claims, predictions, measured, withheld_reason, grid, remarks)

    reference_findings = _read_reference_findings(state)
    # `compute_findings` requires MIN_SEEDS only for rates. Bounds and goals defer to a reference verdict, if any.
    if reference_findings is not None and records.models.groupby(["model", "split"]).size().max() < MIN_SEEDS:
        findings = withhold_bound_verdicts(claims, findings)
    records.tables["findings"] = findings
    state.headline_verdicts = format_headline_verdicts(claims, findings)
    state.verdict_summary = format_verdict_summary(claims, findings)
    state.verdicts = format_verdict_tables(claims, findings)
    if reference_findings is None:
        return

    comparison = build_reference_table(claims, findings, reference_findings)
    if not comparison.empty:
        inside_count = (comparison.Inside == "yes").sum()
        state.reference_agreement = f"{inside_count} of {len(comparison)} results lie inside the reference interval"
        state.verdict_summary += f" Compared with the reference results, {state.reference_agreement}."
        state.verdicts += f"\n\n**Compared with the reference results.**\n\n{format_markdown_table(comparison)}"


def _read_reference_findings(state: ReportState) -> pd.DataFrame | None:
    """Return the reference findings, or None unless this is a user's full run of a study that has them."""
    path = REFERENCE_REPORTS_DIRECTORY / state.study.name / "findings.csv"
    if state.run_type != "full" or state.is_reference or not path.exists():
        return None
    return read_csv(path)
