"""Download the Kermany dataset through kagglehub, with a lock, an inactivity timeout and SHA-256 verification."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partialmethod
from pathlib import Path

from pneumo_keras.data.directories import scan_directory
from pneumo_keras.data.file_listing import list_files
from pneumo_keras.messages import InputError, format_items
from pneumo_keras.storage.atomic_write import acquire_lock
from pneumo_keras.storage.cache import ensure_cache_entry
from pneumo_keras.storage.hashing import compute_file_checksum, compute_hash

logger = logging.getLogger(__name__)

KAGGLE_HANDLE = "paultimothymooney/chest-xray-pneumonia/versions/2"
IMAGE_DIRECTORY = "chest_xray"
CHECKSUM_FILE = Path(__file__).with_name("kermany.sha256")  # sha256sum format, relative to IMAGE_DIRECTORY
TIMEOUT_SECONDS = 60.0  # to connect, and between received bytes


def download_kermany() -> Path:
    """Return the directory of a verified copy of the dataset, downloading it unless kagglehub has cached it."""
    logger.info("--data is not set: using the Kermany dataset from Kaggle (about 2.3 GB, downloaded once)")
    try:
        with redirect_stdout(sys.stderr):  # kagglehub logs to standard output, which may be JSON
            root_directory = _fetch_dataset()
    except Exception as error:  # kagglehub's errors share no other base
        raise InputError(
            f"Could not download the Kermany dataset ({type(error).__name__}: {error}). "
            "Run the command again to retry. Pass --data PATH for a local copy, or --data demo for synthetic images."
        ) from error

    # The marker is in the package's cache because kagglehub's may be read-only. A modified file changes its key.
    checksums = _read_checksums()
    key = compute_hash(str(root_directory), checksums, _list_file_metadata(root_directory))

    def verify_and_write_marker(marker_path: Path) -> None:
        _verify_dataset(root_directory, checksums)
        marker_path.touch()

    ensure_cache_entry(f"downloads/{key}.verified", Path.exists, verify_and_write_marker)
    return root_directory


def _fetch_dataset() -> Path:
    """Return kagglehub's directory for KAGGLE_HANDLE. A complete copy needs no network, lock or write access."""
    import kagglehub  # slow to import, and most runs do not need it
    import requests
    from kagglehub.cache import Cache
    from kagglehub.handle import parse_dataset_handle

    kagglehub_cache = Cache()
    handle = parse_dataset_handle(KAGGLE_HANDLE)
    if cached_directory := kagglehub_cache.load_from_cache(handle):
        return Path(cached_directory).absolute()

    output_directory = Path(kagglehub_cache.get_path(handle))
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with acquire_lock(output_directory), _set_default_timeout(TIMEOUT_SECONDS):
        try:
            return Path(kagglehub.dataset_download(KAGGLE_HANDLE)).absolute()
        except requests.RequestException:
            raise  # keep the partial archive, which kagglehub resumes
        except Exception:
            # kagglehub reuses any archive of the expected size, so a corrupt one would fail on every retry.
            Path(kagglehub_cache.get_archive_path(handle)).unlink(missing_ok=True)
            raise


@contextmanager
def _set_default_timeout(timeout_seconds: float) -> Iterator[None]:
    """Apply `timeout_seconds` to calls of `requests.Session.send` that omit `timeout`, as kagglesdk's do.

    `socket.setdefaulttimeout` has no effect on those calls, because requests sets the socket's timeout to None.
    """
    import requests

    original_send = requests.Session.send
    requests.Session.send = partialmethod(original_send, timeout=timeout_seconds)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        requests.Session.send = original_send  # type: ignore[method-assign]


def _read_checksums() -> dict[str, str]:
    """Map each image's path, relative to the dataset's root directory, to its expected SHA-256."""
    rows = (line.split(maxsplit=1) for line in CHECKSUM_FILE.read_text(encoding="utf-8").splitlines())
    return {f"{IMAGE_DIRECTORY}/{name}": checksum for checksum, name in rows}


def _list_file_metadata(root_directory: Path) -> list[tuple[str, int, int]]:
    """Return the relative path, size and modification time of each file that the dataset loader considers."""
    metadata = []
    for path in list_files(root_directory):
        with suppress(OSError):  # such as a dangling symbolic link, which is not loaded
            status = (root_directory / path).stat()
            metadata.append((str(path), status.st_size, status.st_mtime_ns))
    return metadata


def _verify_dataset(root_directory: Path, checksums: Mapping[str, str]) -> None:
    """Raise InputError unless the images that `scan_directory` selects are exactly those in `checksums`."""
    logger.info(f"verifying the SHA-256 of {len(checksums):,} images")
    failures = _find_checksum_failures(root_directory, checksums)
    unexpected_paths = []
    if not failures:
        # The archive repeats every image one level down. `scan_directory` selects a duplicate only if it differs.
        duplicate_paths = {f"{IMAGE_DIRECTORY}/{path}" for path in checksums}
        extra_paths = {entry.path for entry in scan_directory(root_directory)} - checksums.keys()
        failures = [f"{path}: SHA-256 mismatch" for path in sorted(extra_paths & duplicate_paths)]
        unexpected_paths = sorted(extra_paths - duplicate_paths)

    if failures:
        if _invalidate_download(root_directory):
            advice = "Run the command again to download it again"
        else:
            advice = "This copy is read-only. Set KAGGLEHUB_CACHE to a writable directory to download another"
        raise InputError(
            f"{len(failures):,} file(s) of the Kermany dataset in {root_directory} failed verification. "
            f"{advice}, or pass --data PATH to use a copy without verification:{format_items(failures)}"
        )
    if unexpected_paths:
        raise InputError(
            f"{len(unexpected_paths):,} image(s) in {root_directory} are not part of the Kermany dataset. "
            "Move them elsewhere, or pass --data PATH to use a copy without verification:"
            f"{format_items(unexpected_paths)}"
        )


def _find_checksum_failures(root_directory: Path, checksums: Mapping[str, str]) -> list[str]:
    """Return "PATH: reason" for each file in `checksums` that is missing, unreadable or has another SHA-256."""
    failures = []
    for path, expected_checksum in checksums.items():
        try:
            if compute_file_checksum(root_directory / path) != expected_checksum:
                failures.append(f"{path}: SHA-256 mismatch")
        except FileNotFoundError:
            failures.append(f"{path}: missing")
        except OSError as error:
            failures.append(f"{path}: {error.strerror}")
    return failures


def _invalidate_download(root_directory: Path) -> bool:
    """Remove kagglehub's completion marker so that the next run overwrites the files. Return False if read-only."""
    from kagglehub.cache import get_cached_path, mark_as_incomplete
    from kagglehub.handle import parse_dataset_handle

    handle = parse_dataset_handle(KAGGLE_HANDLE)
    if root_directory != Path(get_cached_path(handle)).absolute():  # a mount in a Kaggle or Colab notebook
        return False
    try:
        with acquire_lock(root_directory):
            mark_as_incomplete(handle)
    except OSError:
        return False
    return True
