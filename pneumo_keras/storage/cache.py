"""The on-disk cache: locate, create, list and remove its entries.

An entry is a file or a directory. Its name is its path relative to the cache root, such as `images/KEY.npy`.
"""

import io
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from platformdirs import user_cache_path

from pneumo_keras.messages import InputError
from pneumo_keras.storage.atomic_write import STAGING_PREFIX, acquire_lock, get_lock_path, remove_path, write_atomically
from pneumo_keras.storage.hashing import SHORT_HASH_LENGTH, compute_hash


class CacheSection(NamedTuple):
    """A subdirectory of the cache root."""

    description: str
    path_pattern: str  # matches the paths that the package creates, because the user may keep other files there


KEY_PATTERN = f"[0-9a-f]{{{SHORT_HASH_LENGTH}}}"
_ARRAY_PATTERN = rf"{KEY_PATTERN}\.npy"
_DIRECTORY_PATTERN = rf"{KEY_PATTERN}(/.*|\.whole)?"
_RUN_FILE_PATTERN = rf"model\.keras|run\.json|checkpoint\.npz|{_ARRAY_PATTERN}|bundle-{KEY_PATTERN}(/.*)?"
CACHE_SECTIONS = {
    "images": CacheSection("decoded images", _ARRAY_PATTERN),
    "features": CacheSection("features of frozen backbones", _ARRAY_PATTERN),
    "texture": CacheSection("texture features", _ARRAY_PATTERN),
    "archives": CacheSection("extracted archives", _DIRECTORY_PATTERN),
    "demo": CacheSection("synthetic images", _DIRECTORY_PATTERN),
    "downloads": CacheSection(
        "released models, and markers of verified downloads", rf"{KEY_PATTERN}\.(keras|verified)"
    ),
    "plans": CacheSection("plans stored by release 0.3.0 or earlier", rf"{KEY_PATTERN}\.json"),
    "runs": CacheSection("trained models", rf"{KEY_PATTERN}(/({_RUN_FILE_PATTERN}))?|[^/]+\.{KEY_PATTERN}\.json"),
}


def get_cache_root() -> Path:
    """Return `$PNEUMO_CACHE` or, if it is not set, the platform's user cache directory."""
    return Path(os.environ.get("PNEUMO_CACHE") or user_cache_path("pneumo_keras")).expanduser().absolute()


def list_cache_roots() -> list[Path]:
    """Return the cache root, followed by the user cache directory as a fallback if the two differ."""
    return list(dict.fromkeys([get_cache_root(), user_cache_path("pneumo_keras")]))


def resolve_cache_path(name: str, is_complete: Callable[[Path], bool]) -> Path:
    """Return the path of the entry `name` in the first cache root where it is complete or can be written."""
    for root in list_cache_roots():
        path = root / name
        with suppress(PermissionError):
            if is_complete(path):
                return path
            if _is_writable(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                return path
    raise InputError(f"Cannot write to the cache, {get_cache_root()}. Set PNEUMO_CACHE to a writable directory.")


def _is_writable(path: Path) -> bool:
    existing_ancestor = next(parent for parent in path.parents if parent.exists())
    required_paths = (path, get_lock_path(path), existing_ancestor)
    return all(os.access(required, os.W_OK) for required in required_paths if required.exists())


def ensure_cache_entry(name: str, is_complete: Callable[[Path], bool], create: Callable[[Path], None]) -> Path:
    """Return the path of the entry `name`. If it is incomplete, first call `create(path)` under the entry's lock."""
    path = resolve_cache_path(name, is_complete)
    if not is_complete(path):
        with acquire_lock(path):
            if not is_complete(path):  # another process may have created it while this one waited for the lock
                create(path)
    return path


def load_or_create_array(name: str, write: Callable[[BinaryIO], None]) -> np.ndarray:
    """Memory-map the `.npy` entry `name` read-only. If it is missing or truncated, first call `write(file)`."""

    def create_file(path: Path) -> None:
        with write_atomically(path) as staging_path, staging_path.open("wb") as file:
            write(file)

    return np.load(ensure_cache_entry(name, _is_array_complete, create_file), mmap_mode="r")


def _is_array_complete(path: Path) -> bool:
    try:
        np.load(path, mmap_mode="r")
    except (FileNotFoundError, ValueError, EOFError):
        return False
    return True


def build_npy_header(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    """Return the header of an `.npy` file, to which the caller appends the rows.

    Appending raises `OSError` on a full disk, whereas writing through a memory map kills the process.
    """
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()


def ensure_cached_directory(name: str, populate: Callable[[Path], None]) -> Path:
    """Return the path of the directory entry `name`. If it is incomplete, first call `populate` on an empty directory.

    The marker file `KEY.whole` stores a hash of the file names and sizes, to detect a deleted or truncated file.
    """

    def create_directory(directory: Path) -> None:
        remove_path(directory)
        with write_atomically(directory) as staging_directory:
            staging_directory.mkdir()
            populate(staging_directory)
        directory.with_suffix(".whole").write_text(_compute_listing_hash(directory))

    return ensure_cache_entry(name, _is_directory_complete, create_directory)


def _is_directory_complete(directory: Path) -> bool:
    marker_path = directory.with_suffix(".whole")
    return marker_path.exists() and marker_path.read_text() == _compute_listing_hash(directory)


def _compute_listing_hash(directory: Path) -> str:
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    return compute_hash([(path.relative_to(directory).as_posix(), path.stat().st_size) for path in paths])


def list_cache_paths(section: str) -> list[Path]:
    """Return the paths that the package created in `section`, including staging and lock files, children first."""
    directory = get_cache_root() / section
    paths = []
    for path in directory.rglob("*"):
        name = path.relative_to(directory).as_posix().replace(STAGING_PREFIX, "")
        name = re.sub(r"\.([^/]+)\.lock$", r"\1", name)
        if re.fullmatch(CACHE_SECTIONS[section].path_pattern, name):
            paths.append(path)
    return sorted(paths, reverse=True)


def clear_cache(sections: Sequence[str]) -> None:
    """Remove the package's files from `sections`, or from every section if one of them is "all".

    If `sections` is empty, clear every section except `runs`, because models take hours to train again.
    """
    if unknown_sections := set(sections) - {*CACHE_SECTIONS, "all"}:
        raise InputError(
            f"The cache has no section '{min(unknown_sections)}'. Choose from {', '.join(CACHE_SECTIONS)}, or all."
        )
    if "all" in sections:
        sections = list(CACHE_SECTIONS)
    elif not sections:
        sections = [section for section in CACHE_SECTIONS if section != "runs"]
    for section in sections:
        for path in list_cache_paths(section):
            if path.is_symlink() or path.is_file():
                path.unlink()
            elif not any(path.iterdir()):
                path.rmdir()
