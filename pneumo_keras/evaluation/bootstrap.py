"""The patient bootstrap for one fixed model, vectorized because scikit-learn would take minutes."""

import hashlib

import numpy as np
import pandas as pd

from pneumo_keras.evaluation.metrics import CALIBRATION_BINS, assign_calibration_bins

RESAMPLE_COUNT = 2000
MAX_CACHE_ENTRIES = 256
_score_cache: dict[bytes, pd.DataFrame] = {}  # a comparison needs the same run's resamples once per pair of models


def compute_bootstrap_scores(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return a row of metrics per resample of one run's patients. Runs with the same patients get paired resamples."""
    row_hashes = pd.util.hash_pandas_object(predictions[["patient", "label", "probability", "prediction"]], index=False)
    key = hashlib.sha256(row_hashes.to_numpy()).digest()
    if key not in _score_cache:
        if len(_score_cache) >= MAX_CACHE_ENTRIES:
            del _score_cache[next(iter(_score_cache))]
        _score_cache[key] = _score_resamples(predictions)
    return _score_cache[key].copy()


def _score_resamples(predictions: pd.DataFrame) -> pd.DataFrame:
    random = np.random.RandomState(0)
    patient_indices, patients = pd.factorize(predictions.patient, sort=True)
    batches = []
    batch_size = 250 if len(predictions) <= 10_000 else 25  # bounds the memory
    for _ in range(RESAMPLE_COUNT // batch_size):
        patient_weights = random.multinomial(len(patients), np.full(len(patients), 1 / len(patients)), batch_size)
        # Jeffreys's prior: without it, a run with no errors or a perfect ranking gets an interval of zero width.
        prior = random.gamma(0.5, size=(4, batch_size))
        batches.append(compute_weighted_scores(predictions, patient_weights[:, patient_indices].astype(float), prior))
    return pd.concat(batches, ignore_index=True)


def compute_weighted_scores(predictions: pd.DataFrame, weights: np.ndarray, prior: np.ndarray) -> pd.DataFrame:
    """Return the metrics for each row of `weights`, of shape (resamples, images).

    `prior`, of shape (4, resamples), holds pseudo-counts of true negatives, false positives, false negatives and true
    positives. For the ranking metrics, the predicted positives among them rank above all images and the others below.
    """
    label, probability = predictions.label.to_numpy(), predictions.probability.to_numpy()
    tn, fp, fn, tp = (weights @ np.eye(4)[2 * label + predictions.prediction.to_numpy()]).T + prior
    image_counts = weights.sum(axis=1)

    # The weight of each class at each distinct probability, in descending order.
    order = np.argsort(-probability)
    starts = np.unique(-probability[order], return_index=True)[1]
    prior_tn, prior_fp, prior_fn, prior_tp = prior
    positives = np.column_stack([prior_tp, np.add.reduceat((weights * label)[:, order], starts, axis=1), prior_fn])
    negatives = np.column_stack(
        [prior_fp, np.add.reduceat((weights * (1 - label))[:, order], starts, axis=1), prior_tn]
    )
    cumulative_positives = positives.cumsum(axis=1)
    cumulative_images = (positives + negatives).cumsum(axis=1)
    precisions = cumulative_positives / np.where(cumulative_images > 0, cumulative_images, 1)
    calibration_gaps = (
        np.eye(CALIBRATION_BINS)[assign_calibration_bins(predictions.probability)] * (probability - label)[:, None]
    )

    scores = {
        "accuracy": (tp + tn) / (tp + tn + fp + fn),
        "sensitivity": tp / (tp + fn),
        "specificity": tn / (tn + fp),
        "precision": tp / (tp + fp),
        "precision_normal": tn / (tn + fn),
        "f1": 2 * tp / (2 * tp + fp + fn),
        "f1_normal": 2 * tn / (2 * tn + fp + fn),
        "balanced_accuracy": (tp / (tp + fn) + tn / (tn + fp)) / 2,
        "mcc": (tp * tn - fp * fn) / np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)),
        "kappa": 2 * (tp * tn - fp * fn) / ((tp + fp) * (fp + tn) + (tp + fn) * (fn + tn)),
        "auc": (negatives * (cumulative_positives - positives / 2)).sum(axis=1) / ((tp + fn) * (tn + fp)),
        "pr_auc": (positives * precisions).sum(axis=1) / (tp + fn),
        "brier": weights @ (probability - label) ** 2 / image_counts,
        "calibration_error": np.abs(weights @ calibration_gaps).sum(axis=1) / image_counts,
    }
    scores |= {f"{name}_macro": (scores[name] + scores[f"{name}_normal"]) / 2 for name in ("precision", "f1")}
    return pd.DataFrame(scores)
