"""Load a bundle and run inference with it, without TensorFlow."""

import json
import textwrap
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pneumo_keras.bundles.ood_detection import OODDetector
from pneumo_keras.bundles.preprocessing import PreprocessedImage, preprocess_file, stack_pixels
from pneumo_keras.bundles.rejection_messages import REJECTION_MESSAGES
from pneumo_keras.data.images import repeat_channels
from pneumo_keras.messages import InputError
from pneumo_keras.storage.hashing import compute_file_checksum
from pneumo_keras.storage.output_metadata import BUNDLE, read_metadata

if TYPE_CHECKING:
    import keras

CompiledNetwork = Callable[[np.ndarray], list[np.ndarray]]

SHIPPED_BUNDLE_DIRECTORY = Path(__file__).with_name("robust-cnn")
MODEL_FILE_NAMES = ("model.onnx", "model.keras", "scope.npz")
INFERENCE_BATCH_SIZE = 64
MAX_CAUSE_LENGTH = 200


def compute_checksums(directory: Path) -> dict[str, str]:
    """Return the SHA-256 checksum of each model file in `directory`, by file name."""
    return {name: compute_file_checksum(directory / name) for name in MODEL_FILE_NAMES}


def validate_threshold(threshold: float | None) -> None:
    """Raise `InputError` unless `threshold` is None or strictly between 0 and 1."""
    if threshold is not None and not 0 < threshold < 1:
        raise InputError(f"threshold must be between 0 and 1, not {threshold}.")


def run_network(network: CompiledNetwork, channel_count: int, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities (n,) and OOD features (n, feature_count) of grayscale `pixels` (n, size, size)."""
    probability_batches = []
    feature_batches = []
    for start in range(0, len(pixels), INFERENCE_BATCH_SIZE):
        batch = repeat_channels(pixels[start : start + INFERENCE_BATCH_SIZE], channel_count)
        # The outputs are identified by rank, so that their order in the ONNX file does not matter.
        features, probabilities = sorted(network(batch), key=np.ndim, reverse=True)
        probability_batches.append(probabilities[:, 0])
        feature_batches.append(features.reshape(len(batch), -1))
    return np.concatenate(probability_batches), np.concatenate(feature_batches)


class Bundle:
    """A model with its preprocessing, decision threshold and out-of-distribution (OOD) detector.

    Args:
        directory: The bundle's directory. None selects the shipped bundle, and so does "robust-cnn" unless a bundle
            exists at that relative path.
        threshold: A decision threshold that overrides the stored one.

    Attributes:
        directory: The bundle's directory.
        metadata: The contents of `bundle.json`.
        name: The model's name.
        threshold: The probability at or above which the prediction is pneumonia.
        max_ood_distance: The largest Mahalanobis distance that the OOD detector accepts.
        image_size: The width and height of the model's input, in pixels.
        channel_count: The number of channels of the model's input.
        resize: The resize method that the model was trained with.

    Raises:
        InputError: If the bundle is incomplete, corrupt or of a newer format, or `threshold` is not between 0 and 1.
    """

    def __init__(self, directory: str | Path | None = None, threshold: float | None = None) -> None:
        self.directory = _resolve_directory(directory)
        try:
            self._load_metadata()
            self._verify_checksums()
        except InputError:  # a subclass of ValueError
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.directory} is not a complete bundle ({error}). Create one with `pneumo export`."
            ) from error
        validate_threshold(threshold)
        if threshold is not None:
            self.threshold = threshold

    def _load_metadata(self) -> None:
        self.metadata: dict[str, Any] = json.loads((self.directory / BUNDLE.metadata_file).read_bytes())
        if self.metadata["format"] > BUNDLE.format:
            raise InputError(f"{self.directory} is a bundle of a later release. Upgrade pneumo_keras to use it.")
        self.name = self.metadata["name"]
        self.threshold = self.metadata["threshold"]
        self.max_ood_distance = self.metadata["scope_limit"]
        preprocessing = self.metadata["preprocessing"]
        self.image_size = preprocessing["size"]
        self.channel_count = preprocessing["channels"]
        self.resize = preprocessing.get("resize_method", "fast")  # formats 1 and 2 always used "fast"

    def _verify_checksums(self) -> None:
        for name, checksum in compute_checksums(self.directory).items():
            if checksum != self.metadata["sha256"][name]:
                raise InputError(
                    f"{self.directory / name} does not match its checksum. Copy or export the bundle again."
                )

    @property
    def run_type(self) -> str:
        """The run type of the training run, such as "full" or "demo"."""
        return read_metadata(self.directory, BUNDLE)["kind"]

    @cached_property
    def _network(self) -> CompiledNetwork:
        from pneumo_keras.openvino_runtime import compile_network  # slow to import

        return compile_network(self.directory / "model.onnx")

    @cached_property
    def ood_detector(self) -> OODDetector:
        """The detector that rejects out-of-distribution images."""
        return OODDetector.load(self.directory / "scope.npz", self.max_ood_distance)

    @cached_property
    def training_hashes(self) -> np.ndarray:
        """The perceptual hashes of the training and validation images, as in `perceptual_hashes`."""
        with np.load(self.directory / "scope.npz") as arrays:
            return arrays["signatures"]

    def load_keras_model(self) -> "keras.Model":
        """Load the Keras model, uncompiled.

        Raises:
            InputError: If Keras cannot load it, as when it has a custom layer or is from a later version of Keras.
        """
        import keras  # slow to import, and not needed for inference

        path = self.directory / "model.keras"
        try:
            return keras.saving.load_model(path, compile=False)
        except Exception as error:  # each layer's deserializer raises its own types
            cause = str(error).rpartition("Exception encountered: ")[2]  # drops the configs of the enclosing layers
            raise InputError(
                f"Keras {keras.__version__} cannot load {path}: {textwrap.shorten(cause, MAX_CAUSE_LENGTH)}\n"
                "Heat maps, `train --from` and `export` need that file. Predicting and evaluating do not."
            ) from error

    def preprocess_file(self, path: Path, keep_untrimmed: bool = False) -> PreprocessedImage:
        """Apply `preprocess_file` to `path` with this bundle's settings."""
        trim = self.metadata["preprocessing"].get("trim", False)  # format 1 did not trim
        return preprocess_file(path, self.image_size, trim, keep_untrimmed, self.resize)

    def score_images(self, images: Sequence[PreprocessedImage]) -> tuple[np.ndarray, list[str]]:
        """Return each image's probability and its rejection reason: a key of `REJECTION_MESSAGES`, or ""."""
        probabilities, features = run_network(self._network, self.channel_count, stack_pixels(images))
        return probabilities, self.ood_detector.find_rejection_reasons(images, features)

    def describe_rejection(self, reason: str) -> str:
        """Return the message for a rejection `reason` of `score_images`."""
        return REJECTION_MESSAGES[reason].format(min_image_size=self.ood_detector.min_image_size)


def is_valid_bundle(directory: Path) -> bool:
    """Return whether `directory` holds a complete bundle of a supported format."""
    try:
        Bundle(directory)
    except InputError:
        return False
    return True


def _resolve_directory(directory: str | Path | None) -> Path:
    if not directory:
        return SHIPPED_BUNDLE_DIRECTORY
    if directory == SHIPPED_BUNDLE_DIRECTORY.name and not Path(directory, BUNDLE.metadata_file).exists():
        return SHIPPED_BUNDLE_DIRECTORY
    return Path(directory).expanduser()
