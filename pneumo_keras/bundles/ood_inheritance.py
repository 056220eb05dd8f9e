"""Keep a base bundle's OOD checks in a fine-tuned model, except where the fine-tuning images contradict them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pneumo_keras.bundles.ood_detection import InheritedChecks, OODDetector
from pneumo_keras.bundles.ood_training import ACCEPTANCE_RATE
from pneumo_keras.bundles.preprocessing import PreprocessedImage

MAX_REJECTED_FRACTION = 0.05  # of the fine-tuning images, so that a few unsuitable ones contradict no check
ROUNDING_MARGIN = 1e-2  # keeps the image at a quantile accepted


def inherit_checks(
    detector: OODDetector,
    base_detector: OODDetector,
    images: Sequence[PreprocessedImage],
    features: np.ndarray,
    calibration_distances: np.ndarray,
) -> tuple[OODDetector, dict[str, float]]:
    """Add the checks of `base_detector` to `detector`.

    A contradicted check is relaxed until it accepts the fine-tuning images, and only for images that are typical of
    them. Everywhere else it rejects what it rejected before.

    Args:
        detector: The detector that was fitted on the fine-tuning images.
        base_detector: The base bundle's detector, which must read the same features.
        images: The fine-tuning images.
        features: Their features, of shape (n, feature_count).
        calibration_distances: The Mahalanobis distances, under `detector`, of images that it was not fitted on.

    Returns:
        The combined detector, and the contradictions: for each rejection reason that was relaxed, the fraction of
        `images` that it applied to.
    """
    scores = base_detector.compute_scores(features)
    is_failed = scores > 0
    is_contradicted = _find_contradicted_checks(is_failed)
    required_allowances = np.quantile(scores, ACCEPTANCE_RATE, axis=0, method="higher").clip(min=0) + ROUNDING_MARGIN
    inherited = InheritedChecks(
        base_detector,
        allowances=np.where(is_contradicted, required_allowances, 0),
        max_allowance_distance=float(np.quantile(calibration_distances, 1 - MAX_REJECTED_FRACTION, method="higher")),
    )

    reasons = np.array(base_detector.check_reasons)
    contradictions = {}
    for reason in np.unique(reasons[is_contradicted]).tolist():
        contradictions[reason] = float(is_failed[:, is_contradicted & (reasons == reason)].any(axis=1).mean())

    image_sizes = np.array([image.shorter_side for image in images])
    min_image_size = base_detector.min_image_size
    too_small_fraction = float(np.mean(image_sizes < min_image_size))
    if too_small_fraction > MAX_REJECTED_FRACTION:
        contradictions["too_small"] = too_small_fraction
        min_image_size = int(image_sizes.min())
    min_image_size = max(min_image_size, detector.min_image_size)
    return replace(detector, min_image_size=min_image_size, inherited=inherited), contradictions


def _find_contradicted_checks(is_failed: np.ndarray) -> np.ndarray:
    """Select the columns of `is_failed` that fail most images, until the rest fail at most `MAX_REJECTED_FRACTION`."""
    is_contradicted = np.zeros(is_failed.shape[1], bool)
    for check_index in np.argsort(-is_failed.sum(axis=0), kind="stable"):
        if is_failed[:, ~is_contradicted].any(axis=1).mean() <= MAX_REJECTED_FRACTION:
            break
        is_contradicted[check_index] = True
    return is_contradicted
