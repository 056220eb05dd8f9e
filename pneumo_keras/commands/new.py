"""`pneumo new`: create a study from the template or from another study."""

import os
import re
import shutil
from pathlib import Path

import jupytext

from pneumo_keras.messages import InputError
from pneumo_keras.paths import PACKAGE_DIRECTORY
from pneumo_keras.storage.output_metadata import RUN_TYPES
from pneumo_keras.studies.discovery import get_studies_root, list_studies
from pneumo_keras.studies.study import Study

TEMPLATE_DIRECTORY = PACKAGE_DIRECTORY / "studies" / "template"
TEMPLATE_STUDY_NAME = "my-paper"
# The other paths in reports/.
RESERVED_NAMES = ("local", "pending", "evaluation", "compared", "experiments", "scoreboard", *RUN_TYPES)


def new(name: str, start: str | None = None) -> Study:
    """Create a study that runs without changes: a notebook, its paired script and an entry in `papers/`.

    The files go to `$PNEUMO_STUDIES`, or else to the current copy of the notebooks, or else to the checkout.

    Args:
        name: Lowercase words joined by hyphens, such as "my-paper".
        start: The study to copy, such as "densenet". By default, the template, which has a small CNN.

    Returns:
        The new study. Its `source` is the path of the script, and its `paper_directory` holds `claims.toml`.

    Raises:
        InputError: If `name` is invalid or in use, if `start` trains no image model, or if the only notebooks are
            those of an installed package.
    """
    root_directory = _find_editable_root()
    studies = list_studies(root_directory)
    _validate_name(name)
    last_number = max((int(study.source.name[:2]) for study in studies.values()), default=0)
    script_name = f"{min(last_number + 1, 99):02}_{name.replace('-', '_')}.py"
    study = Study(name, root_directory / "notebooks" / script_name)
    if name in studies or study.paper_directory.exists() or study.source.with_suffix(".ipynb").exists():
        raise InputError(f"{root_directory} already has a study named {name}.")
    model_study_names = [other.name for other in studies.values() if other.role == "model"]
    if start and start not in model_study_names:
        raise InputError(f"--from must be a study of an image model ({', '.join(model_study_names)}), not '{start}'.")

    source_directory = studies[start].paper_directory if start else TEMPLATE_DIRECTORY
    source_script = studies[start].source if start else TEMPLATE_DIRECTORY / "notebook.py"
    shutil.copytree(source_directory, study.paper_directory, ignore=shutil.ignore_patterns("*.py*", "__*"))
    config_text = study.config_path.read_text(encoding="utf-8")
    script = source_script.read_text(encoding="utf-8")
    if start:
        config_text = _adapt_config(config_text, name)
        script = _adapt_script(script, start, name)
    else:
        config_text = config_text.replace(TEMPLATE_STUDY_NAME, name)
        script = script.replace(TEMPLATE_STUDY_NAME, name)
        readme_path = study.paper_directory / "README.md"
        readme = readme_path.read_text(encoding="utf-8")
        readme_path.write_text(readme.replace(TEMPLATE_STUDY_NAME, name), encoding="utf-8")
    study.config_path.write_text(config_text, encoding="utf-8")
    _write_paired_notebook(script, study.source)
    return study


def _find_editable_root() -> Path:
    """Return the directory with the `notebooks/` and `papers/` to add to, which is never an installed package."""
    if not os.environ.get("PNEUMO_STUDIES"):
        for directory in (Path.cwd(), Path.cwd().parent):
            if (directory / "papers").is_dir() and list_studies(directory):
                return directory
    if get_studies_root() == PACKAGE_DIRECTORY:
        raise InputError("Copy the notebooks with `pneumo notebooks DIR` first, and run this command in DIR.")
    return get_studies_root()


def _validate_name(name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name):
        raise InputError(f"A study name must be lowercase words joined by hyphens, such as my-paper, not '{name}'.")
    if re.sub(r"-\d+$", "", name) in RESERVED_NAMES:
        raise InputError(f"The name '{name}' is reserved for another directory of reports. Choose a different one.")


def _adapt_config(text: str, name: str) -> str:
    """Adapt another study's `claims.toml` to the study `name`."""
    text = re.sub(r"(?m)^title = .*", f'title = "{name}"', text)
    # The copy cites no paper, so that the index does not list the original's paper twice.
    text = re.sub(r"(?m)^(citation|short_citation|url|method) = .*\n", "", text)
    # The copy pins no recipe, so that it still gets verdicts after an edit.
    text = re.sub(r"(?m)^(recipe_version|definition_checksum) = .*\n", "", text)
    return re.sub(r"(?m)^\[default_parameters\]\n(.+\n)*\n?", "", text)


def _adapt_script(script: str, source_name: str, name: str) -> str:
    """Adapt the script of the study `source_name` to the study `name`."""
    call_pattern = rf'\b(Report|find_current_study|validate_parameters)\((\s*)"{re.escape(source_name)}"'
    script = re.sub(call_pattern, rf'\1(\2"{name}"', script)
    # The copy has no records to show.
    data_line = 'data: str = "demo"  # or a directory, an archive or a label table'
    return re.sub(r'(?m)^data: str = "recorded".*', data_line, script)


def _write_paired_notebook(script: str, script_path: Path) -> None:
    notebook = jupytext.reads(script, "py:percent")
    # Cells with this tag belong to the original's lesson, whose records and solutions a new study does not have.
    notebook.cells = [cell for cell in notebook.cells if "not-in-reports" not in cell.metadata.get("tags", ())]
    notebook.metadata.jupytext = {"formats": "ipynb,py:percent"}
    notebook.metadata.kernelspec = {"display_name": "Python 3", "language": "python", "name": "python3"}
    jupytext.write(notebook, script_path.with_suffix(".ipynb"))
    jupytext.write(notebook, script_path, fmt="py:percent")
