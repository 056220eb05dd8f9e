"""Extract a zip archive, a tar archive or a MedMNIST `.npz` file into the cache."""

import logging
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from pneumo_keras.messages import InputError
from pneumo_keras.storage.cache import ensure_cached_directory
from pneumo_keras.storage.hashing import compute_hash, compute_short_checksum

logger = logging.getLogger(__name__)

MAX_ARCHIVE_BYTES = 100 * 10**9  # Kermany extracts to 2.5 GB, and ChestX-ray14 to 45 GB
MAX_ARCHIVE_FILES = 500_000  # Kermany has 18,000 files, and ChestX-ray14 has 112,000
MAX_NPZ_BYTES = 10**9  # its arrays are read into memory. PneumoniaMNIST at 224 x 224 has 0.3 GB
EXTRACTOR_VERSION = 2  # raise it when a change alters the extracted files
ZIP_UTF8_FLAG = 0x800


def extract_archive(archive_path: Path) -> Path:
    """Return the cache directory with the archive's files, extracting them on first use."""
    entry_name = f"archives/{compute_hash(compute_short_checksum(archive_path), EXTRACTOR_VERSION)}"
    try:
        return ensure_cached_directory(entry_name, partial(_extract_files, archive_path))
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise InputError(f"{archive_path} is not a directory, a label table or a valid archive ({reason}).") from error


def _extract_files(archive_path: Path, directory: Path) -> None:
    logger.info(f"extracting {archive_path.name}")
    if zipfile.is_zipfile(archive_path):
        _extract_zip(archive_path, directory)
    else:
        _extract_tar(archive_path, directory)


def _extract_zip(archive_path: Path, directory: Path) -> None:
    with zipfile.ZipFile(archive_path) as archive:
        file_sizes = [member.file_size for member in archive.infolist()]
        if archive_path.suffix.lower() == ".npz":
            _extract_medmnist(archive_path, directory, sum(file_sizes))
            return
        _check_size_limits(archive_path, file_sizes)
        for member in archive.infolist():
            member.filename = _decode_member_name(member).replace("\\", "/")  # Windows PowerShell writes backslashes
        archive.extractall(directory, archive.infolist())  # sanitizes paths that point outside `directory`


def _decode_member_name(member: zipfile.ZipInfo) -> str:
    """Return a member's name. Without declaring the encoding, macOS writes UTF-8 and Windows its OEM code page."""
    from bs4 import UnicodeDammit  # slow to import

    has_unicode_name = member.flag_bits & ZIP_UTF8_FLAG or member.filename != member.orig_filename
    if has_unicode_name or member.filename.isascii():
        return member.filename
    return str(UnicodeDammit(member.filename.encode("cp437"), user_encodings=["utf-8", "cp850"]).unicode_markup)


def _extract_tar(archive_path: Path, directory: Path) -> None:
    with tarfile.open(archive_path) as archive:
        _check_size_limits(archive_path, (member.size for member in archive))
        # tarfile raises no error if the file ends between two members, so require the end-of-archive block.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is truncated or corrupt")
        archive.extractall(directory, filter="data")  # rejects paths that point outside `directory`


def _extract_medmnist(archive_path: Path, directory: Path, expanded_bytes: int) -> None:
    if expanded_bytes > MAX_NPZ_BYTES:
        raise InputError(
            f"{archive_path} expands to more than the limit of {MAX_NPZ_BYTES / 1e9:g} GB for an .npz file. "
            "Save its images as files and pass their directory."
        )
    try:
        with np.load(archive_path) as arrays:
            splits = [name.removesuffix("_images") for name in arrays if name.endswith("_images")]
            labels = {split: arrays[f"{split}_labels"].reshape(-1) for split in splits}
            image_count = sum(len(split_labels) for split_labels in labels.values())
            _check_size_limits(archive_path, (0 for _ in range(image_count)))  # the bytes are already checked
            if not splits or not set(splits) <= {"train", "val", "test"}:
                raise ValueError("its arrays have other names")
            for split in splits:
                _write_split_images(directory, split, arrays[f"{split}_images"], labels[split])
    except InputError:  # a subclass of ValueError
        raise
    except (AttributeError, KeyError, MemoryError, TypeError, ValueError) as error:  # a header may declare any shape
        raise InputError(
            f"{archive_path} needs the arrays train_images, train_labels and so on, as in PneumoniaMNIST: {error}."
        ) from error


def _write_split_images(directory: Path, split: str, images: np.ndarray, labels: np.ndarray) -> None:
    """Write each image to `directory/SPLIT/LABEL/SPLIT_INDEX.png`."""
    if images.dtype != np.uint8 or len(images) != len(labels) or not set(labels) <= {0, 1}:
        raise ValueError(f"the {split} images must be uint8, with one label of 0 or 1 each")
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        class_directory = directory / split / str(int(label))
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.squeeze()).save(class_directory / f"{split}_{index}.png", compress_level=1)


def _check_size_limits(archive_path: Path, file_sizes: Iterable[int]) -> None:
    """Raise `InputError` as soon as `file_sizes` exceeds `MAX_ARCHIVE_BYTES` or `MAX_ARCHIVE_FILES`."""
    total_bytes = 0
    for file_count, size in enumerate(file_sizes, 1):
        total_bytes += size
        if total_bytes > MAX_ARCHIVE_BYTES or file_count > MAX_ARCHIVE_FILES:
            raise InputError(
                f"{archive_path} contains more than the limit of {MAX_ARCHIVE_BYTES / 1e9:g} GB or "
                f"{MAX_ARCHIVE_FILES:,} files. If you trust it, extract it and pass the directory."
            )
