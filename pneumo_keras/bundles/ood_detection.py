"""Out-of-distribution (OOD) detection: reject images that differ from a model's training images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pneumo_keras.bundles.preprocessing import PreprocessedImage

MAX_COMPONENT_COUNT = 256
BASE_PREFIX = "base."  # of an inherited detector's arrays in scope.npz


@dataclass(frozen=True)
class Gaussian:
    """A probabilistic PCA model: a Gaussian with principal axes, and isotropic variance in all other directions.

    Attributes:
        mean: The mean, of shape (feature_count,).
        axes: The principal axes, of shape (component_count, feature_count).
        variances: The variance along each axis, followed by the residual variance.
    """

    mean: np.ndarray
    axes: np.ndarray
    variances: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray) -> "Gaussian":
        """Fit to `features` of shape (sample_count, feature_count)."""
        from sklearn.decomposition import PCA  # slow to import, and not needed for inference

        sample_count, feature_count = features.shape
        component_count = max(1, min(MAX_COMPONENT_COUNT, sample_count // 8, feature_count // 2))
        pca = PCA(component_count, svd_solver="randomized", random_state=0).fit(features)
        unexplained_variance = features.var(axis=0, ddof=1).sum() - pca.explained_variance_.sum()
        residual_variance = unexplained_variance / max(1, feature_count - component_count)
        variances = np.append(pca.explained_variance_, residual_variance).clip(min=1e-12)
        return cls(pca.mean_, pca.components_, variances)

    def compute_distances(self, features: np.ndarray) -> np.ndarray:
        """Return the Mahalanobis distance of each row of `features` from the mean."""
        centered = (features - self.mean).astype(float)
        # einsum avoids BLAS, whose threads would busy-wait on the cores that OpenVINO needs.
        projections = np.einsum("nd,kd->nk", centered.astype(self.axes.dtype), self.axes)
        squared_projections = projections.astype(float) ** 2
        squared_residuals = ((centered**2).sum(axis=1) - squared_projections.sum(axis=1)).clip(min=0)
        principal_term = (squared_projections / self.variances[:-1]).sum(axis=1)
        return np.sqrt(principal_term + squared_residuals / self.variances[-1])


@dataclass(frozen=True)
class InheritedChecks:
    """The checks that a fine-tuned model keeps from its base bundle.

    Attributes:
        detector: The base bundle's detector, which reads the same features and may have inherited checks itself.
        allowances: The amount by which each check's threshold is raised, of shape (check_count,). 0 keeps the check.
        max_allowance_distance: The allowances apply only to images within this Mahalanobis distance of the
            fine-tuning images.
    """

    detector: "OODDetector"
    allowances: np.ndarray
    max_allowance_distance: float


@dataclass(frozen=True)
class OODDetector:
    """A linear classifier that rejects known OOD classes, and a Gaussian that rejects all other outliers.

    Attributes:
        gaussian: The distribution of the training images' features.
        max_distance: The largest accepted Mahalanobis distance.
        min_image_size: The smallest accepted shorter side, in pixels.
        class_names: The names of the OOD classes, which are keys of `REJECTION_MESSAGES`.
        weights: The classifier's weights, of shape (class_count, feature_count).
        biases: The classifier's biases, of shape (class_count,). An image with a positive OOD score is rejected.
        inherited: The checks of the bundle that the model was fine-tuned from, if any.
    """

    gaussian: Gaussian
    max_distance: float
    min_image_size: int
    class_names: list[str]
    weights: np.ndarray
    biases: np.ndarray
    inherited: InheritedChecks | None = None

    @classmethod
    def load(cls, path: Path, max_distance: float) -> "OODDetector":
        """Load the detector from a bundle's scope.npz."""
        with np.load(path) as arrays:
            return cls._from_arrays(arrays, max_distance)

    @classmethod
    def _from_arrays(cls, arrays: Mapping[str, np.ndarray], max_distance: float) -> "OODDetector":
        gaussian = Gaussian(arrays["mean"], arrays["axes"], arrays["variances"])
        if "kinds" not in arrays:  # format 1 has no classifier and no minimum size
            return cls(gaussian, max_distance, 0, [], np.zeros((0, len(gaussian.mean))), np.zeros(0))
        inherited = None
        if "allowances" in arrays:
            base_arrays = {
                name.removeprefix(BASE_PREFIX): arrays[name] for name in arrays if name.startswith(BASE_PREFIX)
            }
            base_detector = cls._from_arrays(base_arrays, float(arrays["base_limit"]))
            inherited = InheritedChecks(base_detector, arrays["allowances"], float(arrays["allowance_limit"]))
        return cls(
            gaussian,
            max_distance,
            min_image_size=int(arrays["smallest"]),
            class_names=arrays["kinds"].tolist(),
            weights=arrays["weights"],
            biases=arrays["offsets"],
            inherited=inherited,
        )

    def save(self, path: Path, training_hashes: np.ndarray) -> None:
        """Write a bundle's scope.npz, which also holds the perceptual hashes of the training images."""
        np.savez(path, signatures=training_hashes, **self._to_arrays())

    def _to_arrays(self) -> dict[str, Any]:
        arrays: dict[str, Any] = {
            "mean": self.gaussian.mean,
            "axes": self.gaussian.axes,
            "variances": self.gaussian.variances,
            "kinds": self.class_names,
            "weights": self.weights,
            "offsets": self.biases,
            "smallest": self.min_image_size,
        }
        if self.inherited:
            base_detector = self.inherited.detector
            arrays["base_limit"] = base_detector.max_distance
            arrays["allowances"] = self.inherited.allowances
            arrays["allowance_limit"] = self.inherited.max_allowance_distance
            arrays |= {BASE_PREFIX + name: array for name, array in base_detector._to_arrays().items()}
        return arrays

    @property
    def check_reasons(self) -> list[str]:
        """The rejection reason of each column of `compute_scores`."""
        reasons = [*self.class_names, "outlier"]
        if self.inherited:
            # A relaxed check also fires on valid images, so it shows only that an image is atypical.
            is_relaxed = self.inherited.allowances > 0
            reasons += np.where(is_relaxed, "outlier", self.inherited.detector.check_reasons).tolist()
        return reasons

    def compute_scores(self, features: np.ndarray) -> np.ndarray:
        """Return the OOD scores, of shape (n, check_count). A check rejects an image whose score is positive."""
        class_scores = np.einsum("nd,kd->nk", features, self.weights) + self.biases
        distances = self.gaussian.compute_distances(features)
        scores = [class_scores, distances - self.max_distance]
        if self.inherited:
            is_typical = distances <= self.inherited.max_allowance_distance
            allowances = np.outer(is_typical, self.inherited.allowances)
            scores.append(self.inherited.detector.compute_scores(features) - allowances)
        return np.column_stack(scores)

    def find_rejection_reasons(self, images: Sequence[PreprocessedImage], features: np.ndarray) -> list[str]:
        """Return a key of `REJECTION_MESSAGES` for each rejected image, and "" for each accepted one."""
        check_reasons = np.array(self.check_reasons)
        is_class = check_reasons != "outlier"
        reasons = []
        for image, scores in zip(images, self.compute_scores(features), strict=True):
            if image.shorter_side < self.min_image_size:
                reasons.append("too_small")
            elif image.has_color_patches:
                reasons.append("colored")
            elif (scores[is_class] > 0).any():
                reasons.append(str(check_reasons[is_class][scores[is_class].argmax()]))
            elif (scores <= 0).all():
                reasons.append("")
            else:  # includes a NaN distance
                reasons.append("outlier")
        return reasons
