"""Markdown for a study's claims and their verdicts."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from pneumo_keras.evaluation.claims import Claim
from pneumo_keras.evaluation.metrics import CONFUSION_MATRIX_METRICS
from pneumo_keras.evaluation.verdicts import FINDING_COLUMNS, VERDICTS
from pneumo_keras.reporting.tables import escape_markdown, format_markdown_table

COUNTING_RULE = "Metrics of one confusion matrix that share a verdict count once."
MAX_LISTED_CLAIMS = 8
MIN_ROWS_PER_NOTE = 3  # a sentence that is in this many rows of a table is printed once, below the table


def format_claim_list(claims: Sequence[Claim]) -> str:
    """Return a Markdown list of the headline claims, and of the first few other claims and goals."""
    published = [claim for claim in claims if claim.kind not in ("goal", "informational")]
    headlines = [claim for claim in published if claim.headline]
    others = [claim for claim in published if not claim.headline]
    groups = {
        "Headline claim": [f"{_format_claim(claim)} ({escape_markdown(claim.where)})" for claim in headlines],
        "Other claims" if headlines else "Published claims": [_format_claim(claim) for claim in others],
        "Our own goals": [escape_markdown(claim.name) for claim in claims if claim.kind == "goal"],
    }
    lines = []
    for label, items in groups.items():
        if len(items) > MAX_LISTED_CLAIMS:
            items = [*items[:MAX_LISTED_CLAIMS], f"and {len(items) - MAX_LISTED_CLAIMS} more"]
        if items:
            lines.append(f"- **{label}:** {'; '.join(items)}.")
    return "\n".join(lines)


def _format_claim(claim: Claim) -> str:
    return f"{escape_markdown(claim.name)} **{escape_markdown(claim.printed)}**"


def build_verdict_table(claims: Sequence[Claim], findings: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each of `claims` that is in `findings`, with the evidence for its verdict."""
    findings_by_claim = index_findings(findings)
    rows = []
    for claim in claims:
        if finding := findings_by_claim.get(claim.name):
            estimate = _format_estimate(claim, finding)
            seeds = _format_seeds(claim, finding)
            rows.append(
                [claim.name, claim.published, estimate, seeds, finding["verdict"], finding["reason"], claim.where]
            )
    columns = ["Claim", "Published", "Measured (95% interval)", "Seeds", "Verdict", "Why", "Source"]
    return pd.DataFrame(rows, columns=columns)


def build_goal_table(goals: Sequence[Claim], findings: pd.DataFrame) -> pd.DataFrame:
    """Return the table of `build_verdict_table` with the columns for goals."""
    table = build_verdict_table(goals, findings).drop(columns="Source")
    return table.rename(columns={"Claim": "Our own goal", "Published": "Bound", "Verdict": "Outcome", "Why": "Note"})


def format_headline_verdicts(claims: Sequence[Claim], findings: pd.DataFrame) -> str:
    """Return the Markdown table that opens a report: the verdicts on its headline claims, or else on those goals."""
    headlines = [claim for claim in claims if claim.headline]
    published = [claim for claim in headlines if claim.kind != "goal"]
    if published:
        table = build_verdict_table(published, findings).drop(columns=["Why", "Source"])
    else:
        table = build_goal_table(headlines, findings).drop(columns="Note")
    table["Seeds"] = [text.partition(":")[0] for text in table.Seeds]
    return "" if table.empty else format_markdown_table(table)


def format_verdict_summary(claims: Sequence[Claim], findings: pd.DataFrame) -> str:
    """Return the sentences that count the verdicts on the published claims, and the outcomes of the goals."""
    goal_names = [claim.name for claim in claims if claim.kind == "goal"]
    is_goal = findings.claim.isin(goal_names)
    sentences = []
    if not is_goal.all():
        sentences.append(f"Published claims: {format_verdict_counts(claims, findings[~is_goal])}.")
    if len(_drop_repeated_verdicts(claims, findings)) < len(findings):
        sentences.append(COUNTING_RULE)
    if is_goal.any():
        sentences.append(f"Our own goals: {format_verdict_counts(claims, findings[is_goal])}.")
    return " ".join(sentences)


def format_verdict_tables(claims: Sequence[Claim], findings: pd.DataFrame) -> str:
    """Return Markdown tables of the judged claims, the goals and the informational claims, with headlines first."""
    claims = sorted(claims, key=lambda claim: not claim.headline)
    judged = [claim for claim in claims if claim.kind not in ("goal", "informational")]
    goals = [claim for claim in claims if claim.kind == "goal"]
    informational = [claim for claim in claims if claim.kind == "informational"]
    informational_table = build_verdict_table(informational, findings).drop(columns=["Seeds", "Verdict"])
    column_names = {"Measured (95% interval)": "Measured", "Why": "Note"}
    parts = [
        _format_with_notes("Verdicts on published claims", build_verdict_table(judged, findings), "Why"),
        _format_with_notes("Goals that we set ourselves", build_goal_table(goals, findings), "Note"),
        _format_with_notes(
            "Published values without a verdict", informational_table.rename(columns=column_names), "Note"
        ),
    ]
    return "\n\n".join(filter(None, parts))


def split_sentences(text: str) -> list[str]:
    """Split `text` after each period that a capital letter follows."""
    return re.split(r"(?<=\.) (?=[A-Z])", text) if text else []


def _format_with_notes(title: str, table: pd.DataFrame, column: str) -> str:
    """Return `table` under its `title`, with the sentences that many cells of `column` share as numbered notes."""
    if table.empty:
        return ""
    sentences_by_row = [split_sentences(text) for text in table[column]]
    row_counts = Counter(sentence for sentences in sentences_by_row for sentence in dict.fromkeys(sentences))
    common_sentences = [sentence for sentence, count in row_counts.items() if count >= MIN_ROWS_PER_NOTE]
    universal_sentences = [sentence for sentence in common_sentences if row_counts[sentence] == len(table)]
    notes = [sentence for sentence in common_sentences if sentence not in universal_sentences]

    cells = []
    for sentences in sentences_by_row:
        own_sentences = [sentence for sentence in sentences if sentence not in common_sentences]
        numbers = [str(number) for number, note in enumerate(notes, 1) if note in sentences]
        if numbers:
            own_sentences.append(f"See {'note' if len(numbers) == 1 else 'notes'} {', '.join(numbers)}.")
        cells.append(" ".join(own_sentences))
    table = table.assign(**{column: cells})
    parts = [
        f"**{title}.** {escape_markdown(' '.join(universal_sentences))}".strip(),
        format_markdown_table(table.loc[:, (table != "").any()]),
        "\n".join(f"{number}. {escape_markdown(note)}" for number, note in enumerate(notes, 1)),
    ]
    return "\n\n".join(filter(None, parts))


def build_reference_table(claims: Sequence[Claim], findings: pd.DataFrame, reference: pd.DataFrame) -> pd.DataFrame:
    """Compare a user's `findings` with the `reference` findings, for each claim that has an interval or is exact.

    `Inside` is "yes" if the user's mean is inside the reference interval, or equals the exact reference value.
    """
    findings_by_claim = index_findings(findings)
    reference_by_claim = index_findings(reference)
    rows = []
    for claim in claims:
        finding = findings_by_claim.get(claim.name)
        expected = reference_by_claim.get(claim.name)
        if not finding or not expected or pd.isna(finding["ours"]) or pd.isna(expected["ours"]):
            continue
        value = claim.format(finding["ours"])
        if not pd.isna(expected["low"]):
            is_inside = expected["low"] <= finding["ours"] <= expected["high"]
        elif claim.kind == "exact":
            is_inside = value == claim.format(expected["ours"])
        else:
            continue
        inside = "yes" if is_inside else "no"
        rows.append([claim.name, value, _format_estimate(claim, expected), inside, expected["verdict"]])
    return pd.DataFrame(rows, columns=["Claim", "This run", "Reference (95% interval)", "Inside", "Reference verdict"])


def format_verdict_counts(claims: Sequence[Claim], findings: pd.DataFrame) -> str:
    """Return text such as "3 reproduced, 1 not tested", counted by `COUNTING_RULE`."""
    counts = Counter(_drop_repeated_verdicts(claims, findings))
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if verdict in counts) or "no claims"


def _drop_repeated_verdicts(claims: Sequence[Claim], findings: pd.DataFrame) -> list[str]:
    """Return the verdicts of `findings`, with each distinct verdict on a confusion matrix listed once."""
    matrix_by_claim = {
        claim.name: (claim.model, claim.split, claim.subset)
        for claim in claims
        if claim.metric in CONFUSION_MATRIX_METRICS and claim.kind not in ("goal", "informational")
    }
    sources = [matrix_by_claim.get(name, name) for name in findings.claim]
    return [verdict for _, verdict in dict.fromkeys(zip(sources, findings.verdict, strict=True))]


def index_findings(findings: pd.DataFrame) -> dict[Any, dict[Any, Any]]:
    """Return the rows of `findings` by claim name. Columns that an earlier release did not write are NaN."""
    findings = findings.reindex(columns=FINDING_COLUMNS).fillna({"seeds": 0, "reason": ""})
    return findings.set_index("claim").to_dict("index")


def _format_estimate(claim: Claim, finding: Mapping[str, Any]) -> str:
    value = claim.format(finding["ours"])
    if pd.isna(finding["low"]):
        return value
    return f"{value} ({claim.format(finding['low'])} to {claim.format(finding['high'])})"


def _format_seeds(claim: Claim, finding: Mapping[str, Any]) -> str:
    """Return the seed count, how many seeds reach the published value, and their values in ascending order."""
    seed_count = int(finding["seeds"])
    if pd.isna(finding["seed_values"]):
        return str(seed_count or "")
    occurrences = Counter(claim.format(value) for value in sorted(json.loads(finding["seed_values"])))
    values = ", ".join(value if count == 1 else f"{value} ({count} times)" for value, count in occurrences.items())
    if pd.isna(finding["seeds_reaching"]):
        return f"{seed_count}: {values}"
    return f"{int(finding['seeds_reaching'])} of {seed_count} reach it: {values}"
