"""File locks and atomic writes, so that a killed process leaves no partial file."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

logger = logging.getLogger(__name__)

STAGING_PREFIX = ".draft-"  # starts the name of a file or directory that is still being written


def get_lock_path(path: Path) -> Path:
    """Return the path of the lock file for `path`."""
    return path.with_name(f".{path.name}.lock")


@contextmanager
def acquire_lock(path: Path) -> Iterator[None]:
    """Hold the inter-process lock for `path`. Log a message if another process holds it for over 5 seconds."""
    lock = FileLock(get_lock_path(path))
    try:
        acquired_lock = lock.acquire(timeout=5)
    except Timeout:
        logger.info(f"waiting for another process that is writing {path}")
        acquired_lock = lock.acquire()
    with acquired_lock:
        yield


def remove_path(path: Path) -> None:
    """Remove a file or a directory tree, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a staging path for a file or directory, and rename it to `path` if the block raises no exception.

    The staging path is the same in every process, so concurrent writers must hold `acquire_lock(path)`.
    """
    staging_path = path.with_name(STAGING_PREFIX + path.name)
    remove_path(staging_path)
    try:
        yield staging_path
        staging_path.replace(path)
    finally:
        remove_path(staging_path)
