"""Fine-tune a base bundle: prepare its model, and keep a copy of the bundle with the run."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from pneumo_keras.bundles.bundle import MODEL_FILE_NAMES, Bundle, is_valid_bundle
from pneumo_keras.storage.atomic_write import remove_path, write_atomically
from pneumo_keras.storage.cache import ensure_cache_entry, resolve_cache_path
from pneumo_keras.storage.hashing import compute_hash
from pneumo_keras.storage.output_metadata import BUNDLE

if TYPE_CHECKING:
    import keras

    from pneumo_keras.training.runs import JobRun, Run


def load_fine_tuning_model(bundle: Bundle) -> "keras.Model":
    """Load the model with the layers that compute the OOD features frozen, so that its detector remains valid."""
    from pneumo_keras.bundles.onnx_export import split_at_ood_features  # imports Keras

    model = bundle.load_keras_model()
    feature_extractor, _ = split_at_ood_features(model)
    feature_extractor.trainable = False
    return model


def store_base_bundle(run: "JobRun", bundle: Bundle) -> None:
    """Copy `bundle` into the cache, so that every later export of `run` inherits its checks."""

    def copy_bundle(directory: Path) -> None:
        remove_path(directory)
        with write_atomically(directory) as staging_directory:
            staging_directory.mkdir()
            for name in (*MODEL_FILE_NAMES, BUNDLE.metadata_file):
                shutil.copyfile(bundle.directory / name, staging_directory / name)

    directory = ensure_cache_entry(
        f"runs/{run.id}/bundle-{compute_hash(bundle.metadata)}", is_valid_bundle, copy_bundle
    )
    run.update_metadata(base_bundle=directory.name)


def load_base_bundle(run: "Run") -> Bundle | None:
    """Return the bundle that `store_base_bundle` stored for `run`, or None if `run` was not fine-tuned."""
    if "base_bundle" not in run.metadata:
        return None
    return Bundle(resolve_cache_path(f"runs/{run.id}/{run.metadata['base_bundle']}", is_valid_bundle))
