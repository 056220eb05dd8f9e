"""Replace and remove generated files without losing a file that the user created or modified.

A file counts as generated while its content matches the checksum that the package stored when it wrote the file.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from pneumo_keras.storage.atomic_write import write_atomically
from pneumo_keras.storage.backups import rename_to_backup
from pneumo_keras.storage.hashing import compute_hash, compute_short_checksum
from pneumo_keras.storage.migrations import UNKNOWN_CHECKSUM, is_format_1_scoreboard
from pneumo_keras.storage.output_metadata import REPORT, read_metadata, serialize_metadata

logger = logging.getLogger(__name__)

CHECKSUM_COMMENT_PREFIX = "<!-- pneumo_keras "


def is_generated_file(path: Path, stored_checksum: str | None) -> bool:
    """Return whether `path` is a regular file that matches `stored_checksum`."""
    if not path.is_file() or path.is_symlink():
        return False
    return stored_checksum in (UNKNOWN_CHECKSUM, compute_short_checksum(path))


def back_up_user_file(path: Path) -> None:
    """Rename `path` to `STEM.yours-N.SUFFIX`, with the lowest unused N."""
    backup_path = rename_to_backup(path, "yours")
    logger.warning(f"{path} was created or modified outside pneumo_keras, so it is renamed to {backup_path.name}")


def remove_generated_files(directory: Path, checksums: Mapping[str, str]) -> None:
    """Remove the files in `directory` that match `checksums`, which maps relative paths to stored checksums."""
    for name, checksum in checksums.items():
        path = directory / name
        if path.resolve().is_relative_to(directory.resolve()) and is_generated_file(path, checksum):
            path.unlink()
    with suppress(OSError):  # the directory is missing or not empty
        (directory / "figures").rmdir()


def write_page(path: Path, text: str) -> None:
    """Write a Markdown or HTML page that no metadata file lists, with its checksum in a trailing comment.

    A generated page that the user modified is backed up first. If the user created `path`, nothing is written.
    """
    if path.exists():
        existing_text = path.read_text(encoding="utf-8", errors="replace")
        if CHECKSUM_COMMENT_PREFIX in existing_text:
            body = existing_text.rpartition(CHECKSUM_COMMENT_PREFIX)[0]
            if existing_text != _append_checksum_comment(body):
                back_up_user_file(path)
        elif not is_format_1_scoreboard(existing_text):
            return
    with write_atomically(path) as staging_path:
        staging_path.write_text(_append_checksum_comment(text), encoding="utf-8")


def _append_checksum_comment(text: str) -> str:
    return f"{text}{CHECKSUM_COMMENT_PREFIX}{compute_hash(text)} -->\n"


def update_report_file(directory: Path, name: str, transform: Callable[[str], str]) -> None:
    """Apply `transform` to the text file `name` of a report, and update its stored checksum.

    The file is skipped if the user modified it, or if the report's format stores no checksums.
    """
    metadata = read_metadata(directory)
    path = directory / name
    stored_checksum = metadata.get("files", {}).get(name)
    if stored_checksum == UNKNOWN_CHECKSUM or not is_generated_file(path, stored_checksum):
        return
    old_text = path.read_text(encoding="utf-8")
    new_text = transform(old_text)
    if new_text == old_text:
        return
    with (
        write_atomically(path) as staging_path,
        write_atomically(directory / REPORT.metadata_file) as metadata_staging_path,
    ):
        staging_path.write_text(new_text, encoding="utf-8")
        metadata["files"][name] = compute_short_checksum(staging_path)
        metadata_staging_path.write_text(serialize_metadata(metadata), encoding="utf-8")
