"""Read a parameter file, and list the combinations of a sweep."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import yaml
from pandas.api.types import is_list_like

from pneumo_keras.messages import InputError

Sweep = Mapping[str, Any] | Sequence[Mapping[str, Any]]
# The keys of a parameter file that are arguments of `reproduce`, by their valid types.
OPTION_TYPES: dict[str, Any] = {
    **dict.fromkeys(["data", "originals", "external", "output_directory"], str),
    **dict.fromkeys(["seeds", "quick", "sweep", "folds"], object),  # `reproduce` validates these
    "columns": dict,
}


class _UniqueKeyLoader(yaml.SafeLoader):
    """A loader that rejects a repeated key, of which PyYAML would keep only the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                raise yaml.YAMLError(f"the key '{key}' is repeated.")
        return super().construct_mapping(node, deep)


def read_parameter_file(path: str | Path) -> dict[str, Any]:
    """Read a YAML file of notebook parameters, which may also have the keys `sweep` and `folds`.

    Args:
        path: The file. A relative path in it starts from the working directory, as with papermill.

    Returns:
        The keyword arguments for `reproduce`.

    Raises:
        InputError: If the file is not a YAML mapping, or if a key is repeated or has a value of the wrong type.
    """
    try:
        with Path(path).expanduser().open("rb") as file:
            parameters = yaml.load(file, _UniqueKeyLoader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if not isinstance(parameters, dict):
        raise InputError(f"{path} must map parameter names to values, as in `epochs: 3`.")
    if "sweep" in parameters and parameters["sweep"] is None:
        raise InputError(f"The sweep in {path} is empty. Indent its parameters below `sweep:`.")
    options = {"parameters": parameters}
    for name, option_type in OPTION_TYPES.items():
        value = parameters.pop(name, None)
        if value is None:
            continue
        if not isinstance(value, option_type):
            raise InputError(f"'{name}' in {path} must be a {option_type.__name__}, not {value!r}.")
        options["out" if name == "output_directory" else name] = value
    return options


def expand_sweep(sweep: Sweep | None) -> list[dict[str, Any]]:
    """Return each combination of a grid's values, or of each grid in a list. A single value needs no list."""
    if sweep is None:
        return [{}]
    grids: Sequence[Any] = sweep if isinstance(sweep, list | tuple) else [sweep]
    if not any(grids) or not all(isinstance(grid, Mapping) for grid in grids):
        raise InputError(f"sweep must map parameters to their values, as in `batch_size: [16, 32]`, not {sweep!r}.")
    combinations = []
    for grid in grids:
        value_lists = [list(values) if _is_value_list(values) else [values] for values in grid.values()]
        if not all(value_lists):
            raise InputError(f"Each parameter of a sweep needs at least one value, unlike in {grid!r}.")
        combinations += [dict(zip(grid, values, strict=True)) for values in product(*value_lists)]
    return combinations


def _is_value_list(values: object) -> bool:
    return is_list_like(values) and not isinstance(values, Mapping)
