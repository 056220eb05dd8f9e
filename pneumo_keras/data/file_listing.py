"""List the files and images under a directory, ignoring hidden files and operating system metadata."""

import logging
import os
from pathlib import Path, PurePosixPath

from pneumo_keras.data.images import SUPPORTED_FORMATS_TEXT, is_image
from pneumo_keras.messages import InputError, format_items

logger = logging.getLogger(__name__)

IGNORED_NAMES = {
    "__MACOSX",
    "Thumbs.db",
    "desktop.ini",
    "lost+found",
    "System Volume Information",
    "$RECYCLE.BIN",
    "@eaDir",
}


def list_files(root: Path) -> list[PurePosixPath]:
    """Return the paths of the files under `root`, relative to it and sorted by depth.

    A directory that cannot be read is listed in place of its files, so that the caller can report it.
    """
    paths = []
    errors: list[OSError] = []
    for directory_name, subdirectories, file_names in os.walk(root, followlinks=True, onerror=errors.append):
        directory = Path(directory_name)
        subdirectories[:] = _filter_subdirectories(directory, subdirectories)
        relative_directory = PurePosixPath(directory.relative_to(root).as_posix())
        paths += [relative_directory / name for name in file_names if not _is_ignored(name)]
    paths += [PurePosixPath(Path(error.filename).relative_to(root).as_posix()) for error in errors]
    return sorted(paths, key=lambda path: (len(path.parts), path.parts))


def list_images(root: Path) -> list[PurePosixPath]:
    """Return the paths from `list_files` that are images, and log a warning that lists the others."""
    image_paths = []
    skipped_paths = []
    for path in list_files(root):
        if is_image(root / path):
            image_paths.append(path)
        else:
            skipped_paths.append(str(path))
    if not image_paths:
        raise InputError(f"No {SUPPORTED_FORMATS_TEXT} images in {root}.")
    if skipped_paths:
        logger.warning(
            f"skipping {len(skipped_paths):,} file(s) that are not supported images:{format_items(skipped_paths)}"
        )
    return image_paths


def _filter_subdirectories(directory: Path, names: list[str]) -> list[str]:
    ancestors = {path.resolve() for path in (directory, *directory.parents)}  # a symlink to one would form a cycle
    names = [name for name in names if not _is_ignored(name) and (directory / name).resolve() not in ancestors]
    if {"OCT", "chest_xray"} <= set(names):  # Mendeley v3 also contains retinal scans, some labelled NORMAL
        names.remove("OCT")
    return names


def _is_ignored(name: str) -> bool:
    return name.startswith((".", "~$")) or name in IGNORED_NAMES  # `~$` marks Excel's lock files
