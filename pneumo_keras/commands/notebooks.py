"""`pneumo notebooks`: copy the notebooks and papers for editing."""

import shutil
from pathlib import Path

from pneumo_keras.messages import InputError, format_items
from pneumo_keras.paths import PROJECT_DIRECTORY

COPIED_DIRECTORY_NAMES = ("notebooks", "papers")


def copy_notebooks(output_directory: Path) -> None:
    """Copy `notebooks/` and `papers/` into `output_directory`, which must contain neither."""
    target_directories = [output_directory / name for name in COPIED_DIRECTORY_NAMES]
    existing_paths = [str(directory) for directory in target_directories if directory.exists()]
    if existing_paths:
        raise InputError(
            f"These paths exist and may contain your edits. Choose another directory:{format_items(existing_paths)}"
        )
    for target_directory in target_directories:
        shutil.copytree(
            PROJECT_DIRECTORY / target_directory.name,
            target_directory,
            ignore=shutil.ignore_patterns(".*", "__pycache__"),
            copy_function=shutil.copyfile,  # without the permissions, because an installed file may be read-only
        )
