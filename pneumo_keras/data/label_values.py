"""Convert the values of a label column to 0 (normal) and 1 (pneumonia).

Only unambiguous values are converted by default. Any other value, such as "effusion" or -1, needs a medical decision,
which the user makes with `--positive` and `--negative`.
"""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from pneumo_keras.data.column_roles import normalize_column_name
from pneumo_keras.data.directories import LABEL_BY_DIRECTORY_NAME
from pneumo_keras.data.text import is_missing_value, normalize_text
from pneumo_keras.messages import InputError, format_items

logger = logging.getLogger(__name__)

LABEL_BY_VALUE = LABEL_BY_DIRECTORY_NAME | {
    "no": 0,
    "false": 0,
    "no finding": 0,
    "no findings": 0,
    "yes": 1,
    "true": 1,
    "pnemonia": 1,  # as the CoronaHack dataset spells it
}
ALL_OTHER_VALUES = "others"  # `--negative others` selects every diagnosis that does not mention a positive value
MAX_LISTED_OTHER_VALUES = 200
# Separates the findings of a list or a hierarchy, except in an abbreviation such as `n/a` or a number such as `0,5`.
SEPARATOR_PATTERN = re.compile(r"[|;]|(?<!\d),|,(?!\d)|(?<!\b\w)/")
PNEUMONIA_PATTERN = re.compile(r"pn[eu]+moni[ae]|^(bacterial?|virus|viral|opacity|positive)$")
# A negation or a doubt, which may apply to the other findings of its cell too.
QUALIFIER_PATTERN = re.compile(
    r"\?|\b(no|not|without|absent|r/o|ruled? out|resolved|or|vs|versus|maybe|(possib|probab)l[ey]|(un)?likely"
    r"|susp[ei]c\w*|query|doubtful|uncertain|unsure|unclear|equivocal|indeterminate|inconclusive)\b"
)
NO_DIAGNOSIS_PATTERN = re.compile(
    r"^(blank|none|nil|-\d+|x+|[\W_]+)$|\b(unk|unknown|pending|awaiting|to ?do|tb[acd]|review|exclude\w*|unchanged"
    r"|un(label+|classifi|diagnos|specifi|defin|determin|report|assign)ed|unread\w*|non.?diagnostic|suboptimal)\b"
)

type Findings = frozenset[str]


def normalize_label_value(value: object) -> str:
    """Return `value` as normalized text without a zero fraction (`1.0` gives "1"), or "blank" if it is empty."""
    text = normalize_text(str(value)).strip(" '\"[]{}").rstrip(".")
    return re.sub(r"(?<=\d)[.,]0+$", "", text) or "blank"


def parse_findings(cell: str) -> Findings:
    """Return the normalized values in a cell such as `Mass|Edema`, `['mass', 'edema']` or `Pneumonia/Viral`."""
    parts = SEPARATOR_PATTERN.split(normalize_text(cell.replace("\n", "|")))
    return frozenset({normalize_label_value(part) for part in parts} - {"blank"} or {"blank"})


@dataclass(frozen=True)
class LabelRule:
    """The values of each class. A value with several findings, such as `Pneumonia/Viral`, requires all of them."""

    positive: set[Findings]
    negative: set[Findings]

    def classify(self, findings: Findings) -> int | None:
        """Return the label of a cell, or None if it is unknown, qualified or contradictory."""
        if findings in self.negative:
            return 0
        if matches := [value for value in self.positive if value <= findings]:
            remaining = findings.difference(*matches)
            is_doubtful = any(LABEL_BY_VALUE.get(name) == 0 or QUALIFIER_PATTERN.search(name) for name in remaining)
            return None if is_doubtful else 1
        return None if self._get_unnamed_findings(findings) else 0

    def is_other_diagnosis(self, findings: Findings) -> bool:
        """Return whether `--negative others` applies to a cell that `classify` leaves without a label."""
        if any(_contains_value(findings, value) for value in self.positive):
            return False
        patterns = (PNEUMONIA_PATTERN, QUALIFIER_PATTERN, NO_DIAGNOSIS_PATTERN)
        return not any(
            is_missing_value(name) or any(pattern.search(name) for pattern in patterns)
            for name in self._get_unnamed_findings(findings)
        )

    def _get_unnamed_findings(self, findings: Findings) -> Findings:
        return findings.difference(*(value for value in self.negative if value <= findings))


def parse_label_column(
    table: pd.DataFrame, column_name: str, positive: Sequence[str], negative: Sequence[str]
) -> tuple[pd.Series, str]:
    """Convert a label column to binary labels.

    Args:
        table: The label table.
        column_name: The name of its label column.
        positive: The values that the user counts as pneumonia.
        negative: Further values that the user counts as normal.

    Returns:
        The labels, without the rows that are in neither class, and a description of the user's selection. The
        description is empty if `positive` and `negative` are.

    Raises:
        InputError: If a selected value is missing from the column or is in both classes, or if no value is selected
            and a row is ambiguous.
    """
    findings = _read_findings(table, column_name)
    cells = set(findings)
    selected_positive = set(map(parse_findings, positive))
    selected_negative = set(map(parse_findings, negative))
    selects_others = frozenset([ALL_OTHER_VALUES]) in selected_negative
    selected_negative.discard(frozenset([ALL_OTHER_VALUES]))
    _check_selection(findings, selected_positive, selected_negative)

    rule = _build_rule(cells, selected_positive, selected_negative)
    label_by_cell = {cell: rule.classify(cell) for cell in cells}
    is_binary_column = sum(label != 1 for label in label_by_cell.values()) == 1
    other_cells = set()
    if selects_others or (positive and is_binary_column):
        other_cells = {cell for cell in cells if label_by_cell[cell] is None and rule.is_other_diagnosis(cell)}
    labels = findings.map(lambda cell: 0 if cell in other_cells else label_by_cell[cell])
    unlabeled_rows = findings[labels.isna()].map(_format_value)
    if not positive and not negative:
        _require_all_labels(table[column_name], findings, unlabeled_rows)
        return labels.astype(int), ""

    if selects_others and other_cells:
        other_values = _format_counts(findings[findings.isin(other_cells)].explode(), MAX_LISTED_OTHER_VALUES)
        logger.warning(f"--negative {ALL_OTHER_VALUES} counts these values as normal:{other_values}")
    if not unlabeled_rows.empty:
        logger.warning(
            "excluding the rows that are in neither class. To include a value, pass it to --positive or --negative:"
            + _format_counts(unlabeled_rows)
        )
    # Reports include the description, so it must not list arbitrary values: free text may identify a patient.
    negative_text = _format_values(rule.negative | other_cells)
    if selects_others:
        negative_text = f"{_format_values(rule.negative)} and other diagnoses" if rule.negative else "other diagnoses"
    description = (
        f"Counted as pneumonia: {_format_values(rule.positive)}. As normal: {negative_text}. "
        f"Rows left out: {len(unlabeled_rows):,}"
    )
    return labels.dropna().astype(int), description


def _read_findings(table: pd.DataFrame, column_name: str) -> pd.Series:
    column = table[column_name]
    findings = column.map({cell: parse_findings(cell) for cell in column.unique()}.get)
    # In a table with one column per finding, pneumonia = 0 is normal only if the "No Finding" column is set.
    for name in table.columns.drop(column_name):
        if normalize_column_name(name) != "nofinding":
            continue
        has_no_finding = table[name].map(normalize_label_value).map(LABEL_BY_VALUE) == 1
        for row, values in findings.items():
            if has_no_finding[row] and values <= {"0", "blank"}:
                findings.at[row] = frozenset(["no finding"])
            elif values == {"0"}:
                findings.at[row] = frozenset(["other finding"])
    return findings


def _check_selection(findings: pd.Series, positive: set[Findings], negative: set[Findings]) -> None:
    for value in sorted(positive | negative, key=sorted):
        if not any(value <= cell for cell in findings):
            raise InputError(
                f"The column '{findings.name}' has no value '{_format_value(value)}'. "
                f"It has:{_format_counts(findings.explode())}"
            )
    if conflicting_values := positive & negative:
        raise InputError(f"Both --positive and --negative have {_format_values(conflicting_values)}.")


def _build_rule(cells: set[Findings], positive: set[Findings], negative: set[Findings]) -> LabelRule:
    """Complete the user's selection with the values in `cells` that `LABEL_BY_VALUE` recognizes."""
    default_labels = {frozenset([name]): LABEL_BY_VALUE.get(name) for cell in cells for name in cell}
    default_positive = {value for value, label in default_labels.items() if label == 1}
    default_negative = {value for value, label in default_labels.items() if label == 0}
    return LabelRule(positive or (default_positive - negative), negative | (default_negative - positive))


def _contains_value(findings: Findings, value: Findings) -> bool:
    """Return whether a cell mentions `value`: as whole words or, from four characters, inside a word too."""
    text = " ".join(findings)
    words = re.findall(r"[^\W_]+", text)
    letters = normalize_column_name(text)
    return all(name in (letters if len(name) >= 4 else words) for name in map(normalize_column_name, value))


def _require_all_labels(column: pd.Series, findings: pd.Series, unlabeled_rows: pd.Series) -> None:
    if unlabeled_rows.empty:
        return
    row_list = format_items(f"row {row}: unknown label '{column[row] or name}'" for row, name in unlabeled_rows.items())
    raise InputError(
        f"Some values of the column '{column.name}' are neither pneumonia nor normal:{row_list}\n"
        f"The column has:{_format_counts(findings.explode())}\n"
        "Correct any typing errors, or select the pneumonia values with --positive VALUE ... The remaining "
        f"ambiguous rows are then excluded, unless --negative VALUE ... or --negative {ALL_OTHER_VALUES} "
        "counts them as normal."
    )


def _format_counts(values: pd.Series, max_items: int = 30) -> str:
    counts = values.sort_values().value_counts(sort=False).sort_values(ascending=False, kind="stable")
    return format_items((f"'{value}' in {count:,} row(s)" for value, count in counts.items()), max_items)


def _format_value(value: Findings) -> str:
    return "|".join(sorted(value))


def _format_values(values: Iterable[Findings]) -> str:
    return ", ".join(sorted(f"'{_format_value(value)}'" for value in values)) or "nothing"
