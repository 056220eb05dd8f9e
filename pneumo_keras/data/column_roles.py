"""Detect the file, label, patient, fold and split columns of a label table.

`overrides` maps a role to the column name that the user passed with `--column ROLE=COLUMN`.
"""

import re
from collections.abc import Mapping

import pandas as pd

from pneumo_keras.data.directories import parse_split_name
from pneumo_keras.data.text import normalize_text
from pneumo_keras.messages import InputError

COLUMN_ROLES = ("file", "label", "patient", "fold", "split")
_PATIENT_WORDS = "patient|patienten|pat|pt|subject|subj|child|person|participant"
_ID_WORDS = "id|no|nr|num|number|code|key|identifier|uid|ref|hash"
_FOLD_NAMES = "(k|cv)?fold(id|no|number)?"
# The patterns of each role's normalized column name, in descending order of priority.
COLUMN_NAME_PATTERNS = {
    "file": [
        "file",
        "filename|filepath|path|image|imagename|imagefile|imagepath",
        ".*image(name|index|id)",
        "patientid",
    ],
    "label": ["label", "class|diagnosis|finding|pneumonia|target", "findinglabels?|labels|findings"],
    "patient": [
        "patient",
        f"(anon|study)?({_PATIENT_WORDS})({_ID_WORDS}|mrn)|({_ID_WORDS})({_PATIENT_WORDS})"
        "|patient|subject|child|person|participant|pid"
        f"|(mrn|medicalrecord)({_ID_WORDS})?|(hospital|nhs|chart)(no|number)",
        f"({_PATIENT_WORDS})s?(full)?name|name(of)?({_PATIENT_WORDS})|fullname|surname|lastname|familyname",
    ],
    "fold": [_FOLD_NAMES],
    "split": ["split", f".*(split|subset|partition).*|{_FOLD_NAMES}"],
}
# A split flag is a Boolean column with a name such as `is_test`.
SPLIT_FLAG_NAME_PATTERN = "(is|in|for|usefor)?(train|training|test|testing|holdout|heldout)(set|data)?"
TRUE_PATTERN = r"(1(\.0)?|true|yes|y|x)"
FALSE_PATTERN = r"(0(\.0)?|false|no|n)"
# Limits for detecting a split column by its values.
MAX_DISTINCT_SPLIT_VALUES = 12
MIN_SPLIT_VALUE_FRACTION = 0.05


def normalize_column_name(name: str) -> str:
    """Return the letters and digits of `name`, in lowercase."""
    return re.sub(r"[\W_]", "", normalize_text(name))


def find_candidate_columns(role: str, column_names: list[str], overrides: Mapping[str, str]) -> list[str]:
    """Return the names that match the override for `role` or, without one, its highest-priority matching pattern."""
    if role in overrides:
        exact_matches = [name for name in column_names if name == overrides[role]]
        normalized_override = normalize_column_name(overrides[role])
        return exact_matches or [name for name in column_names if normalize_column_name(name) == normalized_override]
    reserved_names = {normalize_column_name(name) for name in overrides.values()}
    available_names = [name for name in column_names if normalize_column_name(name) not in reserved_names]
    for pattern in COLUMN_NAME_PATTERNS[role]:
        if matches := [name for name in available_names if re.fullmatch(pattern, normalize_column_name(name))]:
            return matches
    return []


def assign_roles(table: pd.DataFrame, overrides: Mapping[str, str]) -> dict[str, str]:
    """Return the column name for each role that `table` has. The override "none" leaves a role unassigned.

    Raises:
        InputError: If an override names no column, or if several columns match one role.
    """
    column_by_role: dict[str, str] = {}
    for role in COLUMN_ROLES:
        unassigned = table.drop(columns=list(column_by_role.values()))
        if role == "patient":
            candidates = _find_patient_columns(unassigned, column_by_role["file"], overrides)
        elif role == "fold":
            candidates = _find_fold_columns(unassigned, overrides)
        elif role == "split":
            candidates = _find_split_columns(unassigned, overrides)
        else:
            candidates = find_candidate_columns(role, list(unassigned), overrides)

        if len(candidates) > 1:
            quoted_names = " and ".join(f"'{name}'" for name in candidates)
            raise InputError(f"{quoted_names} could each be the {role} column. Select one with --column {role}=NAME.")
        if candidates:
            column_by_role[role] = candidates[0]
        elif overrides.get(role, "").lower() not in ("", "none"):
            raise InputError(f"The label table has no column '{overrides[role]}' for the role '{role}'.")
    return column_by_role


def parse_split_column(column: pd.Series, allow_flag: bool) -> pd.Series:
    """Return "train", "val" or "test" for each row, or "" if its value is none of them.

    If `allow_flag` is true, a split flag such as `is_test` is converted to "train" and "test".
    """
    if allow_flag and _has_split_flag_name(column) and _has_boolean_values(column):
        is_flagged = column.str.fullmatch(TRUE_PATTERN, case=False)
        is_train = is_flagged if "train" in normalize_column_name(str(column.name)) else ~is_flagged
        return is_train.map({True: "train", False: "test"})
    splits = column.map({value: parse_split_name(value) for value in column.unique()})
    return splits.where(splits.isin(["train", "val", "test"]), "")


def _find_patient_columns(table: pd.DataFrame, file_column: str, overrides: Mapping[str, str]) -> list[str]:
    candidates = find_candidate_columns("patient", list(table), overrides)
    if not candidates:  # the file column may be the patient column too, as `patientId` is in the RSNA dataset
        return find_candidate_columns("patient", [file_column], overrides if "patient" in overrides else {})
    groupings = {tuple(pd.factorize(table[name])[0]) for name in candidates}
    if len(groupings) == 1:  # columns that group the rows identically are interchangeable
        return candidates[:1]
    return candidates


def _find_fold_columns(table: pd.DataFrame, overrides: Mapping[str, str]) -> list[str]:
    """Return the columns of cross-validation folds. A `fold` column with a value such as "test" is a split column."""
    candidates = find_candidate_columns("fold", list(table), overrides)
    if "fold" in overrides:
        return candidates
    return [name for name in candidates if (parse_split_column(table[name], allow_flag=False) == "").all()]


def _find_split_columns(table: pd.DataFrame, overrides: Mapping[str, str]) -> list[str]:
    if "split" not in overrides:
        table = table.drop(columns=_find_fold_columns(table, {}))
    candidates = find_candidate_columns("split", list(table), overrides)
    if "split" in overrides or [normalize_column_name(name) for name in candidates] == ["split"]:
        return candidates
    return candidates + [name for name in table if name not in candidates and _has_split_values(table[name])]


def _has_split_values(column: pd.Series) -> bool:
    """Return whether `column` is a split flag, or has split names among its values."""
    if _has_split_flag_name(column):
        return _has_boolean_values(column)
    values = column[column != ""]
    if values.nunique() > MAX_DISTINCT_SPLIT_VALUES:
        return False
    # A value of over two words, such as "blood test due", is free text.
    split_names = [value for value in values.unique() if parse_split_name(value) and _count_words(value) <= 2]
    return bool(split_names) and values.isin(split_names).mean() >= MIN_SPLIT_VALUE_FRACTION


def _count_words(value: str) -> int:
    return len(re.split(r"[\s/\\]", value))


def _has_split_flag_name(column: pd.Series) -> bool:
    return bool(re.fullmatch(SPLIT_FLAG_NAME_PATTERN, normalize_column_name(str(column.name))))


def _has_boolean_values(column: pd.Series) -> bool:
    values = column[column != ""]
    return values.nunique() <= 2 and values.str.fullmatch(f"(?:{TRUE_PATTERN}|{FALSE_PATTERN})", case=False).all()
