"""Fit an OOD detector on training images and calibrate its thresholds on validation images."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import RandomState
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import StandardScaler

from pneumo_keras.bundles.corruptions import CORRUPTIONS, Transform, apply_benign_transforms
from pneumo_keras.bundles.ood_detection import Gaussian, OODDetector
from pneumo_keras.bundles.preprocessing import PreprocessedImage, stack_pixels
from pneumo_keras.data.resizing import resize_image
from pneumo_keras.data.trimming import find_content_box

Network = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # maps grayscale pixels to probabilities and features

ACCEPTANCE_RATE = 0.995  # the fraction of calibration images that each threshold accepts
MIN_CALIBRATION_IMAGES = 200  # needed to estimate that quantile
IMAGES_PER_CORRUPTION = 600
MIN_REJECTION_ODDS = 1 / 4  # below 1, because a wrong prediction costs more than a rejection
FEATURE_SCALE = 0.1  # equivalent to 100 times the default L2 penalty
CANDIDATE_SIZE_FRACTIONS = (0.8, 0.6, 0.5, 0.4, 0.3, 0.2)  # of the model's input size
MAX_ACCURACY_DROP = 0.01  # in balanced accuracy, at the minimum image size


def fit_ood_detector(
    network: Network,
    train_pixels: np.ndarray,
    validation_pixels: np.ndarray,
    ood_pixels: np.ndarray,
    min_image_size: int,
) -> tuple[OODDetector, np.ndarray]:
    """Fit an OOD detector on the features of `network`.

    Args:
        network: The model.
        train_pixels: Preprocessed training images in random order, of shape (n, size, size).
        validation_pixels: Preprocessed images that calibrate the thresholds.
        ood_pixels: Preprocessed examples to reject in addition to the corruptions. May be empty.
        min_image_size: The smallest shorter side to accept, in pixels.

    Returns:
        The detector, and the Mahalanobis distances of the held-out images that calibrated it.
    """
    # A threshold from too few images would reject many valid ones, so hold out some training images as well.
    held_out_count = max(0, min(MIN_CALIBRATION_IMAGES - len(validation_pixels), len(train_pixels) // 3))
    calibration_pixels = np.concatenate([validation_pixels, train_pixels[:held_out_count]])
    train_pixels = train_pixels[held_out_count:]

    rng = RandomState(0)
    inlier_features = _extract_class_features(network, train_pixels, [], rng)
    ood_features = {}
    for class_name, corruption in CORRUPTIONS.items():
        indices = rng.choice(len(train_pixels), min(IMAGES_PER_CORRUPTION, len(train_pixels)), replace=False)
        ood_features[class_name] = _extract_class_features(network, train_pixels[indices], [corruption], rng)
    if len(ood_pixels):
        ood_features["unlike"] = _extract_class_features(network, ood_pixels, [], rng)

    gaussian = Gaussian.fit(inlier_features)
    weights, biases = _fit_classifier([inlier_features, *ood_features.values()])

    # The small margins keep the image at each quantile accepted despite rounding differences.
    _, calibration_features = network(calibration_pixels)
    distances = gaussian.compute_distances(calibration_features)
    max_distance = np.quantile(distances, ACCEPTANCE_RATE, method="higher") * (1 + 1e-4)
    ood_scores = (calibration_features @ weights.T + biases).max(axis=1)
    calibrated_log_odds = np.quantile(ood_scores, ACCEPTANCE_RATE, method="higher") + 1e-2
    biases -= max(np.log(MIN_REJECTION_ODDS), calibrated_log_odds)
    return OODDetector(gaussian, float(max_distance), min_image_size, list(ood_features), weights, biases), distances


def _extract_class_features(
    network: Network, pixels: np.ndarray, transforms: Sequence[Transform], rng: RandomState
) -> np.ndarray:
    """Return the features of one class. Half of every class gets benign transforms, so that they predict no class."""
    first_half = pixels[::2]
    second_half = pixels[1::2] if len(pixels) > 1 else pixels
    _, first_features = network(_transform_images(first_half, transforms, rng))
    _, second_features = network(_transform_images(second_half, [*transforms, apply_benign_transforms], rng))
    return np.concatenate([first_features, second_features])


def _transform_images(pixels: np.ndarray, transforms: Sequence[Transform], rng: RandomState) -> np.ndarray:
    """Apply `transforms` to each image, then trim and resize it as inference does."""
    if not transforms:
        return pixels
    transformed = []
    for image_pixels in pixels:
        image = Image.fromarray(image_pixels)
        for transform in transforms:
            image = transform(image, rng)
        content = image.crop(find_content_box(np.asarray(image)))
        transformed.append(resize_image(content, len(image_pixels), "fast"))
    return np.stack(transformed)


def _fit_classifier(features_by_class: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights and biases that map raw features to each later class's log odds against the first class."""
    features = np.concatenate(features_by_class)
    class_sizes = [len(class_features) for class_features in features_by_class]
    labels = np.repeat(range(len(class_sizes)), class_sizes)
    scaler = StandardScaler(copy=False)
    classifier = LogisticRegression(max_iter=1000).fit(FEATURE_SCALE * scaler.fit_transform(features), labels)
    weights = FEATURE_SCALE * (classifier.coef_[1:] - classifier.coef_[0]) / scaler.scale_
    biases = classifier.intercept_[1:] - classifier.intercept_[0] - weights @ scaler.mean_
    return weights.astype("float32"), biases


def find_min_image_size(
    network: Network, validation_images: Sequence[PreprocessedImage], labels: np.ndarray, threshold: float
) -> int:
    """Return the smallest size, in pixels, at which balanced accuracy drops by at most `MAX_ACCURACY_DROP`."""
    validation_pixels = stack_pixels(validation_images)
    input_size = validation_pixels.shape[1]

    def compute_accuracy(image_size: int) -> float:
        restored = []
        for pixels in validation_pixels:
            downsampled = Image.fromarray(pixels).resize((image_size, image_size), Image.Resampling.BILINEAR)
            restored.append(downsampled.resize((input_size, input_size), Image.Resampling.BILINEAR))
        probabilities, _ = network(np.array(restored))
        return balanced_accuracy_score(labels, probabilities >= threshold)

    baseline_accuracy = compute_accuracy(input_size)
    min_image_size = input_size
    for fraction in CANDIDATE_SIZE_FRACTIONS:
        candidate_size = round(fraction * input_size)
        if compute_accuracy(candidate_size) < baseline_accuracy - MAX_ACCURACY_DROP:
            break
        min_image_size = candidate_size
    # A model that was trained on small images must accept them.
    min_validation_size = int(min(image.shorter_side for image in validation_images))
    return min(min_image_size, min_validation_size)
