"""Export a trained model to an output directory. `pneumo export` and `pneumo train` share this step."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from pneumo_keras.bundles.trained_model import TrainedModel
from pneumo_keras.bundles.training_notes import describe_inherited_checks, describe_threshold
from pneumo_keras.storage.output_directory import create_staging_directory, publish_output
from pneumo_keras.storage.output_metadata import BUNDLE

logger = logging.getLogger(__name__)


def publish_bundle(trained: TrainedModel, ood_paths: Sequence[Path], output_directory: Path) -> Path:
    """Build the bundle in the cache, copy it to `output_directory`, and return the directory that it was written to."""
    from pneumo_keras.bundles.builder import build_bundle  # imports Keras, which argument validation does not need

    bundle = build_bundle(trained, ood_paths)
    with create_staging_directory(output_directory) as staging_directory:
        for name in (*bundle.metadata["files"], BUNDLE.metadata_file):
            shutil.copyfile(bundle.directory / name, staging_directory / name)
        bundle_directory = publish_output(staging_directory, output_directory, BUNDLE)
    logger.info(f"Exported {trained.name}, {trained.split.name} split, seed {trained.split.seed}.")
    if note := describe_threshold(bundle.metadata):
        logger.info(note)
    if note := describe_inherited_checks(bundle.metadata):
        logger.warning(note)
    for caveat in (bundle.metadata["caveat"], bundle.metadata["test_caveat"]):
        if caveat:
            logger.warning(f"{caveat}.")
    return bundle_directory
