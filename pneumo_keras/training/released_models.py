"""Download and load a model file that a paper's authors have released."""

import logging
from pathlib import Path

import keras
import requests

from pneumo_keras.messages import InputError
from pneumo_keras.storage.atomic_write import write_atomically
from pneumo_keras.storage.cache import ensure_cache_entry
from pneumo_keras.storage.hashing import compute_file_checksum

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30


def load_released_model(url: str, sha256: str) -> keras.Model:
    """Download a `.keras` file into the cache, unless it is there, and load it in safe mode.

    Args:
        url: The file's URL.
        sha256: The file's expected SHA-256, in lowercase hexadecimal.

    Returns:
        The model, not compiled.

    Raises:
        InputError: If the download fails, or if the file's SHA-256 is not `sha256`.
    """

    def matches_checksum(path: Path) -> bool:
        return path.exists() and compute_file_checksum(path) == sha256

    def download_model(path: Path) -> None:
        logger.info(f"downloading {url}")
        try:
            response = requests.get(url, timeout=TIMEOUT_SECONDS)
            response.raise_for_status()
        except requests.RequestException as error:
            raise InputError(
                f"Could not download {url} ({type(error).__name__}). To work offline, save that file as {path}."
            ) from error
        with write_atomically(path) as staging_path:
            staging_path.write_bytes(response.content)
            if not matches_checksum(staging_path):
                raise InputError(f"The file at {url} does not have the SHA-256 {sha256}.")

    path = ensure_cache_entry(f"downloads/{sha256[:24]}.keras", matches_checksum, download_model)
    return keras.saving.load_model(path, compile=False, safe_mode=True)
