"""The metadata file of an output: a report, a bundle, an evaluation or a comparison.

Every metadata file has these keys:

- `format`: the format version.
- `kind`: the run type, one of `RUN_TYPES`.
- `work`: the input fingerprints, which identify the images and settings that produced the output.
- `files`: the checksum of each generated file, by its path relative to the output directory.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from pneumo_keras.messages import InputError
from pneumo_keras.storage.hashing import compute_short_checksum
from pneumo_keras.storage.migrations import migrate_format_1_metadata, migrate_recipe_ids

RUN_TYPES = ("full", "partial", "edited", "quick", "demo")  # in descending order of priority


class OutputFormat(NamedTuple):
    """The stored format of one type of output."""

    description: str  # for messages, with its article
    metadata_file: str
    required_keys: frozenset[str]  # distinguish the metadata file from a user's file of the same name
    format: int  # the version that this release writes


REPORT = OutputFormat("a report", "provenance.json", frozenset({"format", "study", "kind"}), 3)
BUNDLE = OutputFormat("a bundle", "bundle.json", frozenset({"format", "scope_limit", "sha256"}), 4)
EVALUATION = OutputFormat("an evaluation", "metrics.json", frozenset({"format", "intervals", "in_training"}), 1)
COMPARISON = OutputFormat("a comparison", "comparison.json", frozenset({"format", "entries", "work"}), 1)


def read_metadata(directory: Path, output_format: OutputFormat = REPORT) -> dict[str, Any]:
    """Return the migrated metadata of the output in `directory`, or an empty dict if it holds no such output."""
    metadata_path = directory / output_format.metadata_file
    try:
        metadata = json.loads(metadata_path.read_bytes())
    except (OSError, ValueError):
        return {}
    if not isinstance(metadata, dict) or not output_format.required_keys.issubset(metadata):
        return {}
    if metadata["format"] not in range(1, output_format.format + 1):
        raise InputError(
            f"{directory} is {output_format.description} of a later release. Upgrade pneumo_keras to use it."
        )
    if "work" not in metadata:
        return migrate_format_1_metadata(metadata, metadata_path)
    if output_format is REPORT:
        return migrate_recipe_ids(metadata)
    return metadata


def write_metadata(directory: Path, output_format: OutputFormat, metadata: dict[str, Any]) -> None:
    """Set `metadata["files"]` to the checksums of the files in `directory`, and write the metadata file there."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file() and path.name != output_format.metadata_file)
    metadata["files"] = {path.relative_to(directory).as_posix(): compute_short_checksum(path) for path in paths}
    (directory / output_format.metadata_file).write_text(serialize_metadata(metadata), encoding="utf-8")


def serialize_metadata(metadata: dict[str, Any]) -> str:
    """Return the text of a metadata file."""
    return json.dumps(metadata, indent=2) + "\n"
