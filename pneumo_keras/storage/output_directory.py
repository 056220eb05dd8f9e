"""Publish an output to its directory without losing an earlier result or a user's file.

A command writes its output to a *staging directory*, and `publish_output` moves it to the *output directory*. The
output directory holds the newest output of the highest-priority run type. Every other output is kept in an *archive
directory*, until a new output with the same input fingerprints supersedes it.
"""

import itertools
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pneumo_keras.messages import InputError
from pneumo_keras.storage.atomic_write import STAGING_PREFIX
from pneumo_keras.storage.generated_files import back_up_user_file, is_generated_file, remove_generated_files
from pneumo_keras.storage.output_metadata import REPORT, RUN_TYPES, OutputFormat, read_metadata

logger = logging.getLogger(__name__)

PENDING_DIRECTORY_NAME = f"{STAGING_PREFIX}incoming"  # holds a complete output while its files are being installed
ARCHIVE_NAME_PATTERN = re.compile(rf"({'|'.join(RUN_TYPES)})(-\d+)?")
PRIVACY_NOTICE = "The tables in this directory list image file names, which can identify patients. They are private"


@contextmanager
def create_staging_directory(output_directory: Path) -> Iterator[Path]:
    """Yield an empty temporary directory inside `output_directory`, which is created if it is missing."""
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory, prefix=STAGING_PREFIX) as temporary_directory:
        staging_directory = Path(temporary_directory, "files")
        staging_directory.mkdir()
        yield staging_directory


def mark_private(directory: Path) -> None:
    """Write `PRIVACY_NOTICE` to `PRIVATE.txt` in `directory`."""
    (directory / "PRIVATE.txt").write_text(f"{PRIVACY_NOTICE}: share only report.html.\n", encoding="utf-8")


def validate_output_directory(directory: Path, output_format: OutputFormat) -> None:
    """Complete any interrupted installation, and require `directory` to be empty or to hold such an output."""
    if directory.is_dir():
        _install_pending_output(directory, output_format)
    if not _can_hold_output(directory, output_format):
        raise InputError(
            f"{directory} exists and is not {output_format.description}. Move it, or choose another --out."
        )


def list_output_directories(output_directory: Path, output_format: OutputFormat = REPORT) -> list[Path]:
    """Return `output_directory` followed by its archive directories, omitting any that holds no output."""
    archive_root, subdirectory = _get_archive_layout(output_directory, output_format)
    archives = sorted(path for path in archive_root.glob("*") if ARCHIVE_NAME_PATTERN.fullmatch(path.name))
    candidates = [output_directory, *(path / subdirectory for path in archives)]
    return [directory for directory in candidates if read_metadata(directory, output_format)]


def publish_output(staging_directory: Path, output_directory: Path, output_format: OutputFormat) -> Path:
    """Move a complete output from `staging_directory` to its destination, and return the destination.

    The destination is `output_directory`, or an archive directory if the run type there has a higher priority.
    """
    validate_output_directory(output_directory, output_format)
    new_metadata = read_metadata(staging_directory, output_format)
    destination = _select_destination(output_directory, output_format, new_metadata["kind"])

    old_metadata = read_metadata(destination, output_format)
    if old_metadata and not _is_superseded(old_metadata, new_metadata):
        candidates = _iterate_archive_directories(output_directory, output_format, old_metadata["kind"])
        archive_directory = next(filter(_is_empty, candidates))
        _copy_output(destination, archive_directory, output_format)
        logger.warning(
            f"{destination} held {output_format.description} of other images or settings. "
            f"It is archived in {archive_directory}"
        )
    _install_output(staging_directory, destination, output_format)

    for directory in list_output_directories(output_directory, output_format):
        metadata = read_metadata(directory, output_format)
        if directory not in (destination, output_directory) and _is_superseded(metadata, new_metadata):
            remove_generated_files(directory, metadata["files"])
            (directory / output_format.metadata_file).unlink()
    return destination


def _select_destination(output_directory: Path, output_format: OutputFormat, run_type: str) -> Path:
    existing_metadata = read_metadata(output_directory, output_format)
    if not existing_metadata or RUN_TYPES.index(run_type) <= RUN_TYPES.index(existing_metadata["kind"]):
        return output_directory
    candidates = _iterate_archive_directories(output_directory, output_format, run_type)
    destination = next(directory for directory in candidates if _can_hold_output(directory, output_format))
    logger.warning(
        f"{output_directory} holds {output_format.description} of run type '{existing_metadata['kind']}', "
        f"which has priority over '{run_type}'. The new output is written to {destination}"
    )
    return destination


def _is_superseded(old_metadata: dict[str, Any], new_metadata: dict[str, Any]) -> bool:
    """Return whether the new output's input fingerprints include all those of the old output."""
    return old_metadata["work"].items() <= new_metadata["work"].items()


def _get_archive_layout(output_directory: Path, output_format: OutputFormat) -> tuple[Path, str]:
    """Return the ROOT and the SUBDIRECTORY of the archive directories `ROOT/RUN_TYPE/SUBDIRECTORY`."""
    if output_format is REPORT:
        return output_directory.parent, output_directory.name  # OUT/STUDY is archived in OUT/RUN_TYPE/STUDY
    return output_directory, ""


def _iterate_archive_directories(output_directory: Path, output_format: OutputFormat, run_type: str) -> Iterator[Path]:
    """Yield the possible archive directories for `run_type`: `demo`, `demo-2`, `demo-3` and so on."""
    archive_root, subdirectory = _get_archive_layout(output_directory, output_format)
    yield archive_root / run_type / subdirectory
    for number in itertools.count(2):
        yield archive_root / f"{run_type}-{number}" / subdirectory


def _can_hold_output(directory: Path, output_format: OutputFormat) -> bool:
    return _is_empty(directory) or bool(read_metadata(directory, output_format))


def _is_empty(directory: Path) -> bool:
    """Return whether `directory` is missing, or contains only staging paths and `.DS_Store`."""
    if not directory.is_dir():
        return not directory.exists()
    return all(path.name.startswith(STAGING_PREFIX) or path.name == ".DS_Store" for path in directory.iterdir())


def _copy_output(source: Path, destination: Path, output_format: OutputFormat) -> None:
    file_names = [*read_metadata(source, output_format)["files"], output_format.metadata_file]
    with create_staging_directory(destination) as staging_directory:
        for name in file_names:
            if (source / name).is_file():
                (staging_directory / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(source / name, staging_directory / name)
        _install_output(staging_directory, destination, output_format)


def _install_output(staging_directory: Path, destination: Path, output_format: OutputFormat) -> None:
    destination.mkdir(parents=True, exist_ok=True)
    _install_pending_output(destination, output_format)  # left by an interrupted process, if there is one
    shutil.move(staging_directory, destination / PENDING_DIRECTORY_NAME)
    _install_pending_output(destination, output_format)


def _install_pending_output(directory: Path, output_format: OutputFormat) -> None:
    """Move the files of the pending directory into `directory`.

    The metadata file moves last, so a later call resumes an installation that was interrupted.
    """
    pending_directory = directory / PENDING_DIRECTORY_NAME
    if new_metadata := read_metadata(pending_directory, output_format):
        new_checksums = new_metadata["files"]
        old_checksums = read_metadata(directory, output_format).get("files", {})
        obsolete_checksums = {name: checksum for name, checksum in old_checksums.items() if name not in new_checksums}
        remove_generated_files(directory, obsolete_checksums)
        for name, new_checksum in new_checksums.items():
            if not (pending_directory / name).exists():
                continue  # moved before the interruption
            path = directory / name
            is_replaceable = is_generated_file(path, old_checksums.get(name)) or is_generated_file(path, new_checksum)
            if path.exists() and not is_replaceable:
                back_up_user_file(path)
            path.parent.mkdir(exist_ok=True)
            (pending_directory / name).replace(path)
        (pending_directory / output_format.metadata_file).replace(directory / output_format.metadata_file)
    shutil.rmtree(pending_directory, ignore_errors=True)
