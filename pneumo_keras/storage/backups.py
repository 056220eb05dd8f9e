"""Write a single output file without losing a different file that is already at its path."""

import itertools
from contextlib import suppress
from pathlib import Path

from pneumo_keras.storage.atomic_write import acquire_lock, get_lock_path, write_atomically


def rename_to_backup(path: Path, tag: str) -> Path:
    """Rename `path` to `STEM.TAG-N.SUFFIX`, with the lowest unused N, and return the new path."""
    candidates = (path.with_stem(f"{path.stem}.{tag}-{number}") for number in itertools.count(1))
    return path.rename(next(candidate for candidate in candidates if not candidate.exists(follow_symlinks=False)))


def write_with_backup(path: Path, content: bytes) -> Path | None:
    """Write `content` to `path` atomically, after renaming a different file there to `STEM.previous-N.SUFFIX`.

    Returns:
        The backup's path, or None if `path` was absent, was empty or already held `content`.
    """
    with acquire_lock(path):
        try:
            with write_atomically(path) as staging_path:
                staging_path.write_bytes(content)
                is_different = path.exists() and path.read_bytes() not in (content, b"")
                return rename_to_backup(path, "previous") if is_different else None
        finally:
            # A waiting process detects the removal and locks a new file. On Windows, filelock removes the file itself.
            with suppress(OSError):
                get_lock_path(path).unlink()
