"""Format migrations: convert what earlier releases stored to the current format, in memory, when it is read."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

if TYPE_CHECKING:
    import pandas as pd

# The generated files of each format 1 output, by the name of its metadata file.
FORMAT_1_FILES = {
    "bundle.json": ["README.md", "model.onnx", "model.keras", "scope.npz"],
    "metrics.json": ["report.html", "predictions.csv"],
    "provenance.json": ["README.md", "report.html", "report.ipynb", "predictions.csv", "models.csv", "findings.csv"],
}
FORMAT_1_SCOREBOARD_PREFIX = "# Scoreboard\n\nFor research and teaching, not for diagnosis."
# The first 8 digits of the hashes that report format 2 stored for the recipes that are now version 1, by study.
VERSION_1_HASHES = {
    "densenet": (
        "1869e1ed 766df629 b071d4dc 0282016e 590b59df 4d6bea5d 472e4999 03d2c673 3935c00b b8e0a9a9 4c2796d6 "
        "d717fc94 b0f947af cfe7fc9b 657c09a7 3cffd1c7 e45b3ed6 62c90121 129d3d90 75b06150 b09b6680 8d3135f6 "
        "7a209468 7a1d31c8 168cfb10 4bac1e9a 09a74e93 1571235a f304b0f0 74e16913"
    ),
    "efficientnet": "448d1c74 7875605e 6260ccef bcfefb10",
    "robust-cnn": "65e1eb4d a8a865d6 ae0073c6",
    "small-cnn": "c4fe4fbb 0f4838c7 8954cb4d 275cdc49",
    "texture-mlp": "7d677672",
}
UNKNOWN_VERSION = "unknown"  # the version of any other recipe in report formats 1 and 2
UNKNOWN_CHECKSUM = "unknown"  # the checksum of a file of a format 1 output, which matches any content


def format_recipe_id(study: str, model: str, version: int | str, parameters: Mapping[str, Any] | None = None) -> str:
    """Return a recipe id as report format 3 stores it, such as `small-cnn/small-cnn@1?epochs=3`."""
    recipe_id = f"{study}/{model}@{version}"
    if not parameters:
        return recipe_id
    return f"{recipe_id}?{urlencode(sorted(parameters.items()))}"


def migrate_recipe_ids(metadata: dict[str, Any]) -> dict[str, Any]:
    """Add `recipe_version` to a format 2 report's metadata, and replace the hashes of version 1 with recipe ids."""
    fingerprints = metadata["work"]
    study = metadata["study"]
    if "edited" not in fingerprints or "recipe_version" in fingerprints:
        return metadata  # the study trains no model, or the metadata needs no migration

    recipe_keys = [key for key in fingerprints if key != "edited" and key not in metadata["data"]]  # "MODEL, SPLIT"
    version_1_hashes = VERSION_1_HASHES.get(study, "").split()
    if any(fingerprints[key][:8] not in version_1_hashes for key in recipe_keys):
        return metadata | {"work": fingerprints | {"recipe_version": UNKNOWN_VERSION}}
    recipe_ids = {key: format_recipe_id(study, key.rsplit(", ", 1)[0], 1) for key in recipe_keys}
    return metadata | {"work": fingerprints | recipe_ids | {"recipe_version": 1}}


def migrate_format_1_fingerprints(metadata: dict[str, Any], models: "pd.DataFrame") -> dict[str, Any]:
    """Return the input fingerprints of a format 1 report. Only a full run of a packaged study is recipe version 1."""
    study = metadata["study"]
    if metadata["kind"] != "full" or study not in VERSION_1_HASHES:
        return metadata["work"] | {"recipe_version": UNKNOWN_VERSION}
    data_fingerprints = {role: dataset["fingerprint"] for role, dataset in metadata["data"].items()}
    recipe_ids = {f"{run.model}, {run.split}": format_recipe_id(study, run.model, 1) for run in models.itertuples()}
    return metadata["work"] | data_fingerprints | recipe_ids | {"edited": False, "recipe_version": 1}


def migrate_format_1_metadata(metadata: dict[str, Any], metadata_path: Path) -> dict[str, Any]:
    """Add `kind`, `files` and `work` to metadata of release 0.3.0 or earlier.

    `work` gets a placeholder that differs from every later fingerprint, so a new output archives this one.
    """
    file_names = list(FORMAT_1_FILES[metadata_path.name])
    readme_path = metadata_path.with_name("README.md")
    if metadata_path.name == "provenance.json" and readme_path.exists():
        readme = readme_path.read_text(encoding="utf-8", errors="replace")  # links to every table and figure
        file_names += re.findall(r"\]\((figures/[^/)]+\.png|[\w-]+\.csv)\)", readme)
    return metadata | {
        "kind": metadata.get("kind", _infer_format_1_run_type(metadata)),
        "files": dict.fromkeys(file_names, UNKNOWN_CHECKSUM),
        "work": {"release": "0.3.0"},
    }


def _infer_format_1_run_type(metadata: dict[str, Any]) -> str:
    """Infer the run type from the stored caveat and notes, the only record of it in a bundle or an evaluation."""
    text = str([metadata.get("caveat"), metadata.get("notes")])
    if "synthetic" in text:
        return "demo"
    if "shortened" in text:
        return "quick"
    return "full"


def is_format_1_scoreboard(text: str) -> bool:
    """Return whether `text` is a scoreboard of release 0.3.0 or earlier, which only its opening lines identify."""
    return text.startswith(FORMAT_1_SCOREBOARD_PREFIX)


def add_role_columns(models: "pd.DataFrame") -> "pd.DataFrame":
    """Add the `role` and hyperparameter columns to a format 1 `models` table.

    Format 1 encoded them in the model name, as in "densenet121, batch 8" and "small-cnn-unweighted".
    """
    models = models.assign(role="main")
    models.loc[models.model.str.endswith("-unweighted"), "role"] = "control"
    for phrase, column in {"learning rate": "learning_rate", "momentum": "momentum", "batch": "batch_size"}.items():
        values = models.model.str.extract(f", {phrase} (.*)")[0].astype(float)
        is_variation = values.notna()
        if is_variation.any():
            models[column] = values
            models.loc[is_variation, "role"] = "variation"
            models.loc[is_variation, "varies"] = models.model.str.partition(",")[0]
    return models
