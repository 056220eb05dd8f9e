"""Hashes for cache keys, fingerprints and file checksums."""

import hashlib
import json
from pathlib import Path

SHORT_HASH_LENGTH = 24  # hexadecimal digits


def compute_hash(*values: object) -> str:
    """Return the first `SHORT_HASH_LENGTH` digits of the SHA-256 of JSON-serializable `values`."""
    serialized = json.dumps(values, sort_keys=True)
    return hashlib.sha256(serialized.encode()).hexdigest()[:SHORT_HASH_LENGTH]


def compute_file_checksum(path: Path) -> str:
    """Return the SHA-256 of a file's content as 64 hexadecimal digits."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_short_checksum(path: Path) -> str:
    """Return the first `SHORT_HASH_LENGTH` digits of a file's checksum, as cache keys and metadata store it."""
    return compute_file_checksum(path)[:SHORT_HASH_LENGTH]
