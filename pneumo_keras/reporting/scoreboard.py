"""The scoreboard of an output directory: each paper's headline verdict, a ranking of the models, and the reports."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from pneumo_keras.evaluation.claims import Claim
from pneumo_keras.evaluation.metrics import BOUNDED_METRICS
from pneumo_keras.reporting.claim_tables import (
    COUNTING_RULE,
    build_goal_table,
    format_verdict_counts,
    index_findings,
    split_sentences,
)
from pneumo_keras.reporting.glossary import format_glossary
from pneumo_keras.reporting.model_ranking import ModelRanking, format_external_table, format_model_ranking
from pneumo_keras.reporting.page import convert_markdown_to_html, render_header, render_page
from pneumo_keras.reporting.seed_plot import SeedRow, render_seed_plot
from pneumo_keras.reporting.tables import COLUMN_NAMES, escape_markdown
from pneumo_keras.reporting.templating import render_template
from pneumo_keras.storage.generated_files import update_report_file, write_page

TITLE = "Do published pneumonia classifiers reproduce?"
INDEX_LABEL = "Overview"
SEED_PLOT_FILE_NAME = "seeds.svg"


@dataclass
class StudySummary:
    """What the scoreboard shows of one report. The fields after `claims` are set only if it has verdicts."""

    name: str
    title: str
    run_type: str
    caveat: str = ""
    paper: Mapping[str, str] = field(default_factory=dict)  # see `Study.paper`
    claims: list[Claim] = field(default_factory=list)
    headline: str = ""
    conclusion: str = ""
    findings: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def has_verdicts(self) -> bool:
        """Whether the report is a full run."""
        return self.run_type == "full"

    @property
    def verdict_counts(self) -> str:
        """Text such as "3 reproduced, 1 not tested"."""
        return format_verdict_counts(self.claims, self.findings)

    @property
    def headline_claims(self) -> list[Claim]:
        """The published claims for the table of papers. A study that cites a source with no method has none."""
        if "citation" in self.paper and "method" not in self.paper:
            return []
        return [claim for claim in self.claims if claim.headline and claim.kind != "goal"]

    @cached_property
    def goal_table(self) -> pd.DataFrame:
        """The outcomes of the headline goals."""
        goals = [claim for claim in self.claims if claim.headline and claim.kind == "goal"]
        return build_goal_table(goals, self.findings)


@dataclass(frozen=True)
class Scoreboard:
    """The content of a scoreboard."""

    studies: list[StudySummary]
    missing_studies: list[str]  # the studies with no report, or with one that is out of date
    ranking: ModelRanking | None
    external_predictions: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # by the name of the dataset


class PaperRow(NamedTuple):
    """One row of the table of papers."""

    study: StudySummary
    claim: Claim
    quantity: str
    reason: str  # Markdown
    verdict: str = "not tested"
    measured: str = ""
    seed_count: int = 0
    seed_values: tuple[float, ...] = ()


def write_scoreboard_pages(scoreboard: Scoreboard, output_directory: Path) -> None:
    """Write `README.md`, `index.html` and the plot of seeds, and update the header of each study's `report.html`."""
    paper_rows = [_build_paper_row(study, claim) for study in scoreboard.studies for claim in study.headline_claims]
    seed_rows = [_build_seed_row(row) for row in paper_rows if row.seed_values and row.claim.metric in BOUNDED_METRICS]
    figures = {}
    if seed_rows:
        seed_plot = render_seed_plot(seed_rows)
        write_page(output_directory / SEED_PLOT_FILE_NAME, seed_plot)
        figures[SEED_PLOT_FILE_NAME] = seed_plot.encode()

    render_markdown = partial(
        render_template,
        "scoreboard.md.j2",
        title=TITLE,
        scoreboard=scoreboard,
        paper_rows=paper_rows,
        figures=figures,
        ranking=format_model_ranking(scoreboard.ranking) if scoreboard.ranking else "",
        external_tables={name: format_external_table(rows) for name, rows in scoreboard.external_predictions.items()},
        counting_rule=COUNTING_RULE,
    )
    readme = render_markdown(report_file="README.md")
    write_page(output_directory / "README.md", f"{readme}\n{format_glossary(readme)}")

    links = {INDEX_LABEL: "index.html"} | {study.name: f"{study.name}/report.html" for study in scoreboard.studies}
    page = render_page(
        TITLE,
        convert_markdown_to_html(render_markdown(report_file="report.html")),
        figures=figures,
        file_names=[f"{study.name}/findings.csv" for study in scoreboard.studies],
        header=render_header(links, INDEX_LABEL),
        layout="index",
    )
    write_page(output_directory / "index.html", page)

    for study in scoreboard.studies:
        header = render_header({label: f"../{url}" for label, url in links.items()}, study.name)
        update_report_file(output_directory / study.name, "report.html", partial(_replace_header, header))


def _replace_header(header: str, page: str) -> str:
    """Replace the page's header. Before 0.7.0, a header starts with `<nav>` and has other styles, so it is kept."""
    return re.sub("<header>(?!<nav>).*?</header>", lambda _: header, page, count=1)


def _build_paper_row(study: StudySummary, claim: Claim) -> PaperRow:
    """Return the row for `claim`. A run without verdicts shows no measured value, because it is not evidence."""
    quantity = COLUMN_NAMES.get(claim.metric, claim.metric.replace("_", " ")) or claim.name
    if not study.has_verdicts:
        return PaperRow(study, claim, quantity, escape_markdown(f"{study.caveat}."))
    finding = index_findings(study.findings).get(claim.name)
    if finding is None:
        return PaperRow(study, claim, quantity, "The report predates this claim. Run `pneumo report`.")
    reason = " ".join(study.headline.split()).replace("|", r"\|")
    if finding["verdict"] == "not tested" or not reason:
        reason = escape_markdown(" ".join(split_sentences(finding["reason"])[:1]))
    seed_values = () if pd.isna(finding["seed_values"]) else tuple(json.loads(finding["seed_values"]))
    is_percentage = claim.printed.endswith("%") and not pd.isna(finding["ours"])
    measured = f"{finding['ours']:.1%}" if is_percentage else claim.format(finding["ours"])
    return PaperRow(study, claim, quantity, reason, finding["verdict"], measured, int(finding["seeds"]), seed_values)


def _build_seed_row(row: PaperRow) -> SeedRow:
    label = row.study.paper.get("method", row.study.title)
    return SeedRow(label, row.claim.value, row.claim.printed, list(row.seed_values))
