"""Find studies by name: in the package, in `$PNEUMO_STUDIES`, or beside the running notebook."""

import os
from pathlib import Path

from pneumo_keras.messages import InputError
from pneumo_keras.paths import PROJECT_DIRECTORY
from pneumo_keras.studies.study import (
    Study,
    find_study_scripts,
)


def get_studies_root() -> Path:
    """Return the directory that holds `notebooks/` and `papers/`: `$PNEUMO_STUDIES`, or else the package's."""
    root_directory = Path(os.environ.get("PNEUMO_STUDIES") or PROJECT_DIRECTORY).expanduser().absolute()
    if not (root_directory / "notebooks").is_dir():
        raise InputError(
            f"PNEUMO_STUDIES is {root_directory}, which has no notebooks directory. `pneumo notebooks DIR` creates one."
        )
    return root_directory


def list_studies(root_directory: Path | None = None) -> dict[str, Study]:
    """List the studies.

    Args:
        root_directory: The directory that holds `notebooks/` and `papers/`. By default, `$PNEUMO_STUDIES` or else the
            package's.

    Returns:
        The studies by name, in the order of their notebooks' numbers.

    Raises:
        InputError: If `$PNEUMO_STUDIES` is used and has no `notebooks/`.
    """
    scripts = find_study_scripts(root_directory or get_studies_root())
    return {name: Study(name, source) for name, source in scripts.items()}


def find_study(name: str) -> Study:
    """Find a study in `$PNEUMO_STUDIES` or, if that is not set, in the package.

    Args:
        name: The study's name, such as "small-cnn".

    Returns:
        The study.

    Raises:
        InputError: If no study has that name.
    """
    studies = list_studies()
    if name in studies:
        return studies[name]
    message = f"Unknown study '{name}'. Choose from {', '.join(studies)}."
    if name in list_studies(Path.cwd()):
        message += f" To run the copies in the working directory, set PNEUMO_STUDIES={Path.cwd()}"
    raise InputError(message)


def find_current_study(name: str) -> Study:
    """Find the study of the running notebook, which may be a user's copy.

    The parent of the working directory is searched first, then the working directory, and then as in `find_study`.

    Args:
        name: The study's name, such as "small-cnn".

    Returns:
        The study.

    Raises:
        InputError: If no study has that name.
    """
    for root_directory in (Path.cwd().parent, Path.cwd()):
        if (root_directory / "papers" / name).is_dir():
            studies = list_studies(root_directory)
            if name in studies:
                return studies[name]
    return find_study(name)
