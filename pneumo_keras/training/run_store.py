"""Find and list the runs in the cache. This module does not import Keras."""

import json
import re
import zipfile
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pneumo_keras.evaluation.metrics import score
from pneumo_keras.messages import InputError
from pneumo_keras.storage.cache import KEY_PATTERN, list_cache_roots

RUN_FORMAT = 2
RUN_ID_PATTERN = re.compile("[0-9a-f]{6,24}")  # an id, or a prefix of one
METRIC_COLUMNS = ["validation_accuracy", "validation_auc", "test_accuracy", "test_auc"]
SUMMARY_COLUMNS = ["id", "finished", "release", "study", "model", "parameters", "split", "seed", "epochs", "val_loss"]


def is_finished(directory: Path) -> bool:
    """Return whether `directory` holds a complete `run.json` and `model.keras`."""
    try:
        json.loads((directory / "run.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return zipfile.is_zipfile(directory / "model.keras")


def read_run_metadata(directory: Path) -> dict[str, Any]:
    """Return the content of a run's `run.json`."""
    metadata = json.loads((directory / "run.json").read_bytes())
    if metadata["format"] > RUN_FORMAT:
        raise InputError(f"{directory} is a run of a later release. Upgrade pneumo_keras to use it.")
    return metadata


def find_run_directories(id_prefix: str = "") -> list[Path]:
    """Return the directories of the finished runs whose id starts with `id_prefix`, the oldest first."""
    directories: dict[str, Path] = {}
    for root in list_cache_roots():
        for directory in root.glob(f"runs/{id_prefix}*"):
            if re.fullmatch(KEY_PATTERN, directory.name) and is_finished(directory):
                directories.setdefault(directory.name, directory)
    return sorted(directories.values(), key=_get_finish_time)


def find_run_directory(run_id: str) -> Path:
    """Return the directory of the run whose id is `run_id`, or starts with it."""
    directories = find_run_directories(run_id) if RUN_ID_PATTERN.fullmatch(run_id) else []
    if not directories:
        raise InputError(f"The cache has no finished run with the id '{run_id}'. `pneumo runs` lists the ids.")
    if len(directories) > 1:
        raise InputError(f"{len(directories)} run ids start with '{run_id}'. Pass a longer prefix.")
    return directories[0]


def list_runs() -> pd.DataFrame:
    """List the finished runs in the cache.

    Returns:
        A table with one row per run, the oldest first: its id, study, model, parameters, split, seed and metrics.
        A value that an earlier release did not store is missing.

    Raises:
        InputError: If a run was stored in the format of a later release.
    """
    rows = [_summarize_run(directory) for directory in find_run_directories()]
    return pd.DataFrame(rows, columns=SUMMARY_COLUMNS + METRIC_COLUMNS).astype({"seed": "Int64"})


def _get_finish_time(directory: Path) -> datetime:
    return datetime.fromtimestamp((directory / "model.keras").stat().st_mtime)


def _summarize_run(directory: Path) -> dict[str, Any]:
    metadata = read_run_metadata(directory)
    row = {name: metadata.get(name) for name in ("study", "model", "split", "seed")}
    row |= {
        "id": directory.name,
        "finished": _get_finish_time(directory).isoformat(" ", "minutes"),
        "release": metadata.get("pneumo_keras", "0.3.0 or earlier"),
        "parameters": " ".join(f"{name}={value}" for name, value in metadata.get("study_parameters", {}).items()),
        "epochs": len(metadata["history"]),
        "val_loss": metadata["history"][-1]["val_loss"],
    }
    if "images" in metadata:
        for subset in ("validation", "test"):
            probabilities = np.array(metadata["probabilities"][subset])
            table = pd.DataFrame({"label": metadata["images"][subset]["label"], "probability": probabilities})
            table["prediction"] = (probabilities >= metadata["threshold"]).astype(int)
            row |= {f"{subset}_{metric}": score(table, metric) for metric in ("accuracy", "auc")}
    return row
