"""The parameters of past reproductions, from which `pneumo export STUDY` rebuilds their jobs."""

import json
from contextlib import suppress
from typing import Any

from pneumo_keras.storage.atomic_write import acquire_lock, write_atomically
from pneumo_keras.storage.cache import list_cache_roots, resolve_cache_path
from pneumo_keras.storage.hashing import compute_hash
from pneumo_keras.storage.output_metadata import RUN_TYPES
from pneumo_keras.studies.study import (
    Study,
)


def save_reproduction_parameters(study_name: str, parameters: dict[str, Any], run_type: str) -> None:
    """Store a reproduction's parameters in the cache, so that `pneumo export` can find its runs."""
    text = json.dumps({"parameters": parameters, "kind": run_type})
    path = resolve_cache_path(f"runs/{study_name}.{compute_hash(text)}.json", is_complete=lambda _: False)
    with acquire_lock(path), write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def list_reproductions(study: Study) -> list[dict[str, Any]]:
    """Return the stored reproductions of `study`, by priority of run type and then from newest to oldest."""
    paths = [path for root in list_cache_roots() for path in root.glob(f"runs/{study.name}.*.json")]
    reproductions = []
    for path in sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True):
        with suppress(ValueError):
            reproductions.append(json.loads(path.read_bytes()))
    return sorted(reproductions, key=lambda reproduction: RUN_TYPES.index(reproduction["kind"]))
