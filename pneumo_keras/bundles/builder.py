"""Build a bundle from a trained model."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pneumo_keras import __version__
from pneumo_keras.bundles.bundle import MODEL_FILE_NAMES, Bundle, compute_checksums, is_valid_bundle, run_network
from pneumo_keras.bundles.model_card import render_model_card
from pneumo_keras.bundles.onnx_export import needs_quantization, quantize_weights, write_onnx
from pneumo_keras.bundles.ood_detection import OODDetector
from pneumo_keras.bundles.ood_inheritance import inherit_checks
from pneumo_keras.bundles.ood_training import Network, find_min_image_size, fit_ood_detector
from pneumo_keras.bundles.perceptual_hashes import compute_perceptual_hashes, concatenate_hashes, find_near_duplicates
from pneumo_keras.bundles.preprocessing import PreprocessedImage, preprocess_file, stack_pixels
from pneumo_keras.bundles.scoring import score_dataset
from pneumo_keras.bundles.trained_model import TrainedModel
from pneumo_keras.bundles.training_notes import render_training_notes
from pneumo_keras.data.images import read_files
from pneumo_keras.evaluation import build_prediction_table, compute_bootstrap_difference, score
from pneumo_keras.evaluation.metrics import HEADLINE_METRICS
from pneumo_keras.messages import InputError
from pneumo_keras.openvino_runtime import compile_network
from pneumo_keras.reporting.provenance import describe_dataset
from pneumo_keras.storage.atomic_write import remove_path, write_atomically
from pneumo_keras.storage.cache import ensure_cache_entry
from pneumo_keras.storage.hashing import compute_file_checksum, compute_hash
from pneumo_keras.storage.output_metadata import BUNDLE, RUN_TYPES, write_metadata
from pneumo_keras.training.backend import disable_tf32
from pneumo_keras.training.inference import predict_rows

logger = logging.getLogger(__name__)

MAX_DETECTOR_IMAGES = 3000  # applies separately to the training images and to the OOD examples
PARITY_IMAGE_COUNT = 8
PARITY_TOLERANCE = 1e-3  # between the ONNX and Keras probabilities
KERMANY_VALIDITY = "It has been shown to work on one hospital's children only"
DEFAULT_VALIDITY = "It has been tested on its own held-out images only"
RUN_TYPE_CAVEATS = {
    "demo": "Trained on synthetic images, so its predictions are meaningless",
    "quick": "Trained with a shortened recipe",
}


def build_bundle(trained: TrainedModel, ood_paths: Sequence[Path] = ()) -> Bundle:
    """Return the model's bundle, cached in its run's directory. It rejects images like those at `ood_paths`."""
    run_type = _get_run_type(trained)
    ood_checksums = [compute_file_checksum(path) for path in ood_paths]
    input_fingerprints = {"run": trained.run_id, "threshold": trained.threshold, "unlike": compute_hash(ood_checksums)}
    if trained.base_bundle:
        input_fingerprints["base"] = compute_hash(trained.base_bundle.metadata)

    def write_bundle(directory: Path) -> None:
        logger.info(f"{trained.name}: building the bundle")
        remove_path(directory)
        with write_atomically(directory) as staging_directory:
            staging_directory.mkdir()
            metadata = {
                "format": BUNDLE.format,
                "kind": run_type,
                "caveat": RUN_TYPE_CAVEATS.get(run_type, ""),
                "work": input_fingerprints,
                **_write_model_files(trained, ood_paths, staging_directory),
            }
            model_card = render_model_card(metadata) + render_training_notes(metadata)
            (staging_directory / "README.md").write_text(model_card, encoding="utf-8")
            write_metadata(staging_directory, BUNDLE, metadata)

    descriptions = [trained.name, trained.threshold_rule, describe_dataset(trained.dataset)]
    cache_key = compute_hash(__version__, BUNDLE.format, input_fingerprints, run_type, descriptions)
    return Bundle(ensure_cache_entry(f"runs/{trained.run_id}/bundle-{cache_key}", is_valid_bundle, write_bundle))


def _get_run_type(trained: TrainedModel) -> str:
    """Return the lowest-priority run type among the run, its dataset and its base bundle."""
    run_types = [trained.run_type]
    if trained.dataset.is_demo:
        run_types.append("demo")
    if trained.base_bundle:
        run_types.append(trained.base_bundle.run_type)
    return max(run_types, key=RUN_TYPES.index)


def _write_model_files(trained: TrainedModel, ood_paths: Sequence[Path], directory: Path) -> dict[str, Any]:
    """Write `MODEL_FILE_NAMES` to `directory`, and return the metadata that describes them."""
    model = trained.model
    dataset = trained.dataset
    split = trained.split
    if needs_quantization(model):
        quantize_weights(model)
    model.save(directory / "model.keras")
    write_onnx(model, directory / "model.onnx")
    image_size, channel_count = model.input_shape[2:]
    network = partial(run_network, compile_network(directory / "model.onnx"), channel_count)

    images = {
        "validation": list(_read_images(trained, dataset.subset(split.validation).paths)),
        "test": list(_read_images(trained, dataset.subset(split.test).paths)),
    }
    _verify_onnx_parity(trained, network, images["validation"][:PARITY_IMAGE_COUNT])
    detector, training_hashes, contradictions = _fit_detector(trained, network, images["validation"], ood_paths)
    detector.save(directory / "scope.npz", training_hashes)
    predictions = {subset: _predict_subset(trained, network, detector, subset, images[subset]) for subset in images}

    return {
        "name": trained.name,
        "test_caveat": _describe_test_leakage(trained, images["test"], training_hashes),
        "preprocessing": {
            "size": image_size,
            "channels": channel_count,
            "pixels": "grey, 0 to 255",
            "trim": True,
            "resize": "nearest stretch" if dataset.resize == "nearest" else "bilinear stretch",
            "resize_method": dataset.resize,
        },
        "threshold": trained.threshold,
        "threshold_rule": trained.threshold_rule,
        "scope_limit": detector.max_distance,
        "smallest_side": detector.min_image_size,
        "unlike_images": min(len(ood_paths), MAX_DETECTOR_IMAGES),
        "shown_on": KERMANY_VALIDITY if dataset.is_kermany else DEFAULT_VALIDITY,
        "weight_bits": 8 if needs_quantization(model) else 32,
        "parameters": model.count_params(),
        "pretrained": trained.pretrained_weights,
        "training": {
            "data": describe_dataset(dataset),
            "split": split.name,
            "seed": split.seed,
            "images": len(split.train),
        },
        "scores": {subset: _summarize_predictions(table) for subset, table in predictions.items()},
        "base_bundle": _describe_base_bundle(trained.base_bundle, detector, contradictions),
        "adaptation": _compare_with_base_bundle(trained, predictions["test"]),
        "bytes": {name: (directory / name).stat().st_size for name in MODEL_FILE_NAMES},
        "sha256": compute_checksums(directory),
        "pneumo_keras": __version__,
    }


def _read_images(trained: TrainedModel, paths: Sequence[Path]) -> Iterator[PreprocessedImage]:
    """Preprocess the files as the bundle will."""
    image_size = trained.model.input_shape[2]
    return read_files(
        partial(preprocess_file, image_size=image_size, keep_untrimmed=True, resize=trained.dataset.resize), paths
    )


def _shuffle_paths(paths: Sequence[Path]) -> list[Path]:
    return [paths[index] for index in np.random.RandomState(0).permutation(len(paths))]


def _verify_onnx_parity(trained: TrainedModel, network: Network, images: Sequence[PreprocessedImage]) -> None:
    pixels = stack_pixels(images)
    with disable_tf32():
        keras_probabilities = predict_rows(trained.model, pixels, np.arange(len(pixels)))
    onnx_probabilities, _ = network(pixels)
    max_difference = np.abs(onnx_probabilities - keras_probabilities).max()
    if max_difference > PARITY_TOLERANCE:
        raise InputError(
            f"Cannot export {trained.name}: its ONNX and Keras probabilities differ by up to {max_difference:.2g}."
        )


def _fit_detector(
    trained: TrainedModel, network: Network, validation_images: Sequence[PreprocessedImage], ood_paths: Sequence[Path]
) -> tuple[OODDetector, np.ndarray, dict[str, float]]:
    """Return the OOD detector, the training and validation images' hashes, and `inherit_checks`'s contradictions."""
    validation_labels = trained.dataset.subset(trained.split.validation).manifest.label.to_numpy()
    min_image_size = find_min_image_size(network, validation_images, validation_labels, trained.threshold)

    # Each training image is decoded once. Only the detector's sample stays in memory; the rest are only hashed.
    train_images = _read_images(trained, _shuffle_paths(trained.dataset.subset(trained.split.train).paths))
    train_sample = list(islice(train_images, MAX_DETECTOR_IMAGES))
    training_hashes = compute_perceptual_hashes(chain(train_sample, train_images, validation_images))
    if trained.base_bundle:
        training_hashes = concatenate_hashes(training_hashes, trained.base_bundle.training_hashes)

    ood_images = list(_read_images(trained, _shuffle_paths(ood_paths)[:MAX_DETECTOR_IMAGES]))
    detector, calibration_distances = fit_ood_detector(
        network, stack_pixels(train_sample), stack_pixels(validation_images), stack_pixels(ood_images), min_image_size
    )
    contradictions: dict[str, float] = {}
    if trained.base_bundle and trained.base_bundle.metadata["format"] > 1:  # format 1 reads a layer that is fine-tuned
        images = [*train_sample, *validation_images]
        _, features = network(stack_pixels(images))
        detector, contradictions = inherit_checks(
            detector, trained.base_bundle.ood_detector, images, features, calibration_distances
        )
    return detector, training_hashes, contradictions


def _describe_base_bundle(
    base_bundle: Bundle | None, detector: OODDetector, contradictions: dict[str, float]
) -> dict[str, Any]:
    if not base_bundle:
        return {}
    return {
        "threshold": base_bundle.threshold,
        "checks_inherited": detector.inherited is not None,
        "contradictions": contradictions,
    }


def _predict_subset(
    trained: TrainedModel, network: Network, detector: OODDetector, subset: str, images: Sequence[PreprocessedImage]
) -> pd.DataFrame:
    """Return the prediction table of one subset of the split, with the column `out_of_scope`."""
    split = trained.split
    manifest = trained.dataset.subset(split.subsets[subset]).manifest
    probabilities, features = network(stack_pixels(images))
    predictions = build_prediction_table(
        manifest, probabilities, trained.threshold, model=trained.name, split=split.name, seed=split.seed, subset=subset
    )
    rejection_reasons = detector.find_rejection_reasons(images, features)
    return predictions.assign(out_of_scope=[bool(reason) for reason in rejection_reasons])


def _summarize_predictions(predictions: pd.DataFrame) -> dict[str, float]:
    return {
        "images": len(predictions),
        **{metric: score(predictions, metric) for metric in HEADLINE_METRICS},
        "out_of_scope": float(predictions.out_of_scope.mean()),
    }


def _compare_with_base_bundle(trained: TrainedModel, test_predictions: pd.DataFrame) -> dict[str, dict[str, float]]:
    """Return each test metric before and after fine-tuning, with each model at its own threshold."""
    if not trained.base_bundle:
        return {}
    base_predictions = score_dataset(trained.base_bundle, trained.dataset.subset(trained.split.test))
    comparison = {}
    for metric in ("balanced_accuracy", *HEADLINE_METRICS):
        difference = compute_bootstrap_difference(test_predictions, base_predictions, metric)
        comparison[metric] = {
            "before": score(base_predictions, metric),
            "after": score(test_predictions, metric),
            "difference": difference.value,
            "low": difference.low,
            "high": difference.high,
        }
    return comparison


def _describe_test_leakage(
    trained: TrainedModel, test_images: Sequence[PreprocessedImage], training_hashes: np.ndarray
) -> str:
    """Return a caveat if data leakage may inflate the test score, and otherwise ""."""
    dataset = trained.dataset
    split = trained.split
    groups = dataset.manifest.group
    leaked_count = groups[split.test].isin(groups[[*split.train, *split.validation]]).sum()
    if not dataset.is_demo:  # synthetic images are all near-duplicates of each other
        duplicate_count = find_near_duplicates(compute_perceptual_hashes(test_images), training_hashes).sum()
        leaked_count = max(leaked_count, duplicate_count)
    if leaked_count:
        return (
            f"The test score is affected by data leakage: {leaked_count:,} test images share a patient with, "
            "or duplicate, a training or validation image"
        )
    if not dataset.has_patient_id.all():
        return (
            "The test score may be affected by data leakage: patient ids are missing, so a patient may be in both "
            "the training set and the test set"
        )
    return ""
