"""Detect a study whose script and paired `.ipynb` have different cells."""

import logging
import shlex
from pathlib import Path

import jupytext

from pneumo_keras.messages import InputError

logger = logging.getLogger(__name__)


def check_paired_notebook(script_path: Path) -> None:
    """Raise `InputError` if only the `.ipynb` has an edit, because commands run the script. Otherwise only warn.

    The cells determine whether the two files differ. The modification times determine which one has the edit.
    """
    notebook_path = script_path.with_suffix(".ipynb")
    if not notebook_path.exists() or _read_cells(notebook_path) == _read_cells(script_path):
        return
    script_command = f"`jupytext --to py:percent {shlex.quote(str(notebook_path))}`"
    notebook_command = f"`jupytext --to ipynb --update {shlex.quote(str(script_path))}`"
    if notebook_path.stat().st_mtime_ns >= script_path.stat().st_mtime_ns:
        raise InputError(
            f"{notebook_path} is newer than {script_path.name} and has different cells, and commands run the script. "
            f"To keep the notebook's cells, run {script_command}. To keep the script's, run {notebook_command}."
        )
    logger.warning(
        f"Running {script_path}, which is newer than {notebook_path.name}. "
        f"To update the notebook, run {notebook_command}."
    )


def _read_cells(path: Path) -> list[tuple[str, list[str]]]:
    """Return the type and lines of each cell, without blank lines and trailing spaces, which conversion changes."""
    try:
        cells = jupytext.read(path).cells
    except ValueError as error:
        raise InputError(f"Cannot read {path} as a notebook: {error}") from error
    return [
        (cell.cell_type, [line.rstrip() for line in cell.source.splitlines() if line.strip()])
        for cell in cells
        if cell.source.strip()
    ]
