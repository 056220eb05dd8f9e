"""Validate and convert a study's parameters.

papermill only warns of an unknown name, and passes "false" as a string, which Python treats as true.
"""

import ast
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, get_args, get_origin

from pneumo_keras.messages import InputError, require_at_least
from pneumo_keras.studies.discovery import find_current_study
from pneumo_keras.studies.study import Study

BOOLEAN_BY_TEXT = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
DESCRIPTION_BY_TYPE = {bool: "true or false", int: "a whole number", float: "a number"}
MAX_SEED = 2**32 - 1
OPTION_BY_PARAMETER = {name: name for name in ("data", "originals", "external", "seeds", "quick", "out")}
OPTION_BY_PARAMETER |= {"output_directory": "out", "columns": "column"}


def assign_parameters(studies: Sequence[Study], overrides: Mapping[str, object]) -> dict[str, dict[str, Any]]:
    """Return, by study name, the `-p` values that each study accepts, converted to the types that it declares."""
    known_names = sorted({name for study in studies for name in study.training_defaults})
    parameters_by_study: dict[str, dict[str, Any]] = {study.name: {} for study in studies}
    for name, value in overrides.items():
        if name in OPTION_BY_PARAMETER:
            raise InputError(f"Set '{name}' with --{OPTION_BY_PARAMETER[name]}, not with -p or in a sweep.")
        if name not in known_names:
            choices = ", ".join(known_names) or "none"
            raise InputError(f"Unknown parameter '{name}'. The selected studies have: {choices}.")
        for study in studies:
            if name in study.defaults:
                parameters_by_study[study.name][name] = _parse_parameter(study, name, value)
    return parameters_by_study


def validate_parameters(study_name: str, namespace: dict[str, Any], **minimums: float) -> None:
    """Convert a notebook's parameters, in place, to the types that its parameters cell declares.

    papermill passes `false`, `0,1` and YAML's `1e-4` as strings, and only warns of an unknown name.

    Args:
        study_name: The name of the notebook's study, such as "small-cnn".
        namespace: The notebook's `globals()`.
        **minimums: The lowest valid value of each parameter that has one.

    Raises:
        InputError: If a value has the wrong type or is too low, or if papermill passed an unknown parameter.
    """
    study = find_current_study(study_name)
    if unknown_names := _list_injected_names(namespace) - set(study.defaults):
        raise InputError(f"Unknown parameter '{min(unknown_names)}'. {study_name} has: {', '.join(study.defaults)}.")
    namespace.update(parse_parameters(study, namespace))
    for name, minimum in minimums.items():
        if namespace[name] is not None:
            require_at_least(minimum, **{name: namespace[name]})


def parse_parameters(study: Study, namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return the study's parameters that `namespace` holds, each as its declared type."""
    return {name: _parse_parameter(study, name, namespace[name]) for name in study.defaults if name in namespace}


def _list_injected_names(namespace: Mapping[str, Any]) -> set[str]:
    """Return the names in the cell that papermill inserts, from IPython's list of executed cells."""
    # That cell runs second, after the parameters cell, and the list starts with an empty entry.
    cells = [cell for cell in namespace.get("In", ())[2:3] if cell.startswith("# Parameters\n")]
    statements = [statement for cell in cells for statement in ast.parse(cell).body]
    names = {ast.unparse(statement.targets[0]) for statement in statements if isinstance(statement, ast.Assign)}
    return {name for name in names if not name.startswith("PAPERMILL_")}


def _parse_parameter(study: Study, name: str, value: object) -> Any:
    is_optional = study.defaults[name] is None or name == "data"
    if is_optional and str(value).lower() == "none":
        return None
    if name == "seeds":
        return parse_numbers(seeds=value)
    return parse_value(name, value, study.get_parameter_type(name))


def parse_value(name: str, value: object, value_type: Any) -> Any:
    """Convert `value` or its text to a boolean, a finite number or a list of them. Other types are not converted."""
    if get_origin(value_type) is list:
        items = value if isinstance(value, list | tuple | range) else str(value).strip("[]").split(",")
        return [parse_value(name, item, get_args(value_type)[0]) for item in items]
    if value_type not in DESCRIPTION_BY_TYPE:
        return value
    text = str(value).strip()
    with suppress(KeyError, ValueError):
        parsed = BOOLEAN_BY_TEXT[text.lower()] if value_type is bool else value_type(text)
        if math.isfinite(parsed):
            return parsed
    raise InputError(f"'{name}' takes {DESCRIPTION_BY_TYPE[value_type]}, not '{text}'.")


def parse_flag(**parameter: object) -> bool:
    """Convert one parameter to a boolean, as in `parse_flag(quick=quick)`.

    Args:
        **parameter: One keyword argument, whose name appears in the error message. Its value is a boolean, or one of
            "true", "yes", "1", "false", "no" and "0" in any letter case.

    Returns:
        The boolean.

    Raises:
        InputError: If the value is none of those.
    """
    [(name, value)] = parameter.items()
    return parse_value(name, value, bool)


def parse_numbers(**parameter: object) -> list[int]:
    """Convert one parameter to a list of distinct non-negative integers, as in `parse_numbers(seeds=seeds)`.

    Args:
        **parameter: One keyword argument, whose name appears in the error message. Its value is a sequence, an
            integer, or text such as "0,1".

    Returns:
        The integers, in their original order.

    Raises:
        InputError: If the list is empty, or if an item is repeated or is not an integer from 0 to 2**32 - 1.
    """
    [(name, value)] = parameter.items()
    numbers = parse_value(name, value, list[int])
    has_duplicates = len(set(numbers)) < len(numbers)
    if not numbers or has_duplicates or not all(0 <= number <= MAX_SEED for number in numbers):
        raise InputError(f"'{name}' takes distinct non-negative integers, such as 0,1,2, not '{value}'.")
    return numbers
