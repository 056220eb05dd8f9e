"""Texture features, with the definitions of MATLAB's Image Processing Toolbox."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from skimage.feature import graycomatrix, local_binary_pattern

from pneumo_keras.data.dataset import Dataset
from pneumo_keras.data.images import read_files_with_progress, read_image
from pneumo_keras.storage.cache import load_or_create_array
from pneumo_keras.storage.hashing import compute_hash

VERSION = 1  # part of the cache key
LBP_PATTERN_COUNT = 10  # of uniform local binary patterns (LBP) on 8 neighbors
LBP_IMAGE_SIZE = 224
STATISTICS = ["mean", "deviation", "entropy"]
PROPERTIES = ["contrast", "correlation", "energy", "homogeneity"]
FEATURE_COLUMNS = [
    *STATISTICS,
    *(f"image_{name}" for name in PROPERTIES),
    *(f"glcm_{name}" for name in PROPERTIES),
    *(f"lbp_{pattern}" for pattern in range(LBP_PATTERN_COUNT)),
]


def compute_intensity_statistics(image: np.ndarray) -> list[float]:
    """Return the mean, the sample standard deviation and the entropy in bits of a uint8 `image`."""
    levels = np.arange(256)
    frequencies = np.array(Image.fromarray(image).histogram()) / image.size
    mean = frequencies @ levels
    variance = frequencies @ (levels - mean) ** 2 * image.size / (image.size - 1)
    nonzero_frequencies = frequencies[frequencies > 0]
    entropy = -nonzero_frequencies @ np.log2(nonzero_frequencies)
    return [mean, variance**0.5, entropy]


def compute_cooccurrence_matrix(image: np.ndarray) -> np.ndarray:
    """Return the gray-level co-occurrence matrix (GLCM) of a uint8 `image`, of shape (8, 8).

    The settings are the defaults of MATLAB's `graycomatrix`: 8 levels, the right-hand neighbor, and no symmetry.
    """
    return graycomatrix(image // 32, distances=[1], angles=[0], levels=8)[:, :, 0, 0]


def compute_matrix_properties(matrix: np.ndarray) -> list[float]:
    """Return the contrast, correlation, energy and homogeneity of any 2-D `matrix`, as MATLAB's `graycoprops` does.

    scikit-image's version accepts only square matrices, and defines energy and homogeneity differently. For a matrix
    of width W, MATLAB pairs the value at column-major position k with the indices k mod W and k div W.
    """
    probabilities = np.ascontiguousarray(matrix.T).reshape(matrix.shape) / max(1, matrix.sum())
    height, width = probabilities.shape
    row_mean, row_deviations, row_variance = _compute_index_moments(probabilities.sum(axis=1))
    column_mean, column_deviations, column_variance = _compute_index_moments(probabilities.sum(axis=0))
    covariance = np.einsum("ij,j->i", probabilities, column_deviations) @ row_deviations
    variance_product = row_variance * column_variance
    # A view with the value 1 / (1 + |i - j|) at [i, j], which avoids allocating an array of the image's size.
    homogeneity_weights = sliding_window_view(1 / (1 + abs(np.arange(1 - height, width))), width)[::-1]

    contrast = row_variance + column_variance - 2 * covariance + (row_mean - column_mean) ** 2
    correlation = covariance / np.sqrt(variance_product) if variance_product > 0 else 1.0
    energy = np.einsum("ij,ij->", probabilities, probabilities)
    homogeneity = np.einsum("ij,ij->", probabilities, homogeneity_weights)
    return [contrast, correlation, energy, homogeneity]


def _compute_index_moments(marginal: np.ndarray) -> tuple[float, np.ndarray, float]:
    """Return the mean index under the distribution `marginal`, each index's deviation from it, and the variance."""
    indices = np.arange(len(marginal))
    mean = marginal @ indices
    deviations = indices - mean
    return mean, deviations, marginal @ deviations**2


def compute_lbp_histogram(image: np.ndarray) -> list[float]:
    """Return the frequency of each uniform local binary pattern, for 8 neighbors at a radius of one pixel."""
    patterns = local_binary_pattern(image, P=8, R=1, method="uniform").astype(int)
    return list(np.bincount(patterns.ravel(), minlength=LBP_PATTERN_COUNT) / patterns.size)


def _compute_file_features(path: Path) -> list[float]:
    image = read_image(path)
    resized_image = Image.fromarray(image).resize((LBP_IMAGE_SIZE, LBP_IMAGE_SIZE), Image.Resampling.BILINEAR)
    return [
        *compute_intensity_statistics(image),
        *compute_matrix_properties(image),
        *compute_matrix_properties(compute_cooccurrence_matrix(image)),
        *compute_lbp_histogram(np.asarray(resized_image)),
    ]


def extract_texture_features(dataset: Dataset) -> pd.DataFrame:
    """Compute the texture features of every image, or load them from the cache.

    Args:
        dataset: The images, which are read at their original size.

    Returns:
        One row per image with the `FEATURE_COLUMNS`. `image_*` are the `PROPERTIES` of the pixel matrix itself, and
        `glcm_*` those of its co-occurrence matrix. `lbp_*` are computed at 224 x 224, so that a pixel covers a
        similar area of the chest in every image.

    Raises:
        InputError: If a file cannot be decoded, or if `dataset.is_recorded` is true.
    """

    def write_features(file: BinaryIO) -> None:
        rows = read_files_with_progress(_compute_file_features, dataset.paths, "extracting texture features")
        np.save(file, list(rows))

    features = load_or_create_array(f"texture/{compute_hash(VERSION, dataset.pixel_keys)}.npy", write_features)
    return pd.DataFrame(features, columns=FEATURE_COLUMNS, copy=True)
