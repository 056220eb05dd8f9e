"""Compute and search the perceptual hashes that a bundle stores of its training images.

A row has 13 uint64 words: a legacy hash of the untrimmed image, followed by the hash of `data.near_duplicates`. Earlier
releases stored only the legacy hash, so it is compared only with rows that have no other.
"""

from collections.abc import Iterable

import numpy as np
from PIL import Image

from pneumo_keras.bundles.preprocessing import PreprocessedImage
from pneumo_keras.data.near_duplicates import compute_perceptual_hash, match_hashes

WORD_COUNT = 13
LEGACY_WORD_COUNT = 4
LEGACY_THUMBNAIL_SIZE = 64
LEGACY_FREQUENCY_COUNT = 16  # per axis, which gives 256 bits
LEGACY_MAX_HAMMING_DISTANCE = 20


def compute_perceptual_hashes(images: Iterable[PreprocessedImage]) -> np.ndarray:
    """Return the hashes of `images`, which must have `untrimmed_pixels`, as uint64 of shape (n, 13)."""
    rows = [np.concatenate([_compute_legacy_hash(image), compute_perceptual_hash(image.pixels)]) for image in images]
    return np.array(rows, "<u8").reshape(-1, WORD_COUNT)


def concatenate_hashes(*hash_arrays: np.ndarray) -> np.ndarray:
    """Join the hashes of any bundle formats into shape (n, 13). Legacy rows are padded with zeros."""
    return np.concatenate([np.pad(hashes, [(0, 0), (0, WORD_COUNT - hashes.shape[1])]) for hashes in hash_arrays])


def find_near_duplicates(query_hashes: np.ndarray, reference_hashes: np.ndarray) -> np.ndarray:
    """Return a boolean mask of the `query_hashes` that match one of `reference_hashes`, of any bundle format."""
    legacy_queries, queries = np.hsplit(query_hashes, [LEGACY_WORD_COUNT])
    legacy_references, references = np.hsplit(concatenate_hashes(reference_hashes), [LEGACY_WORD_COUNT])
    is_legacy = ~references.any(axis=1)
    is_legacy_match = match_hashes(legacy_queries, legacy_references[is_legacy], LEGACY_MAX_HAMMING_DISTANCE)
    return is_legacy_match | match_hashes(queries, references[~is_legacy])


def _compute_legacy_hash(image: PreprocessedImage) -> np.ndarray:
    """Return the signs of the untrimmed image's low-frequency DCT coefficients, packed as uint64 of shape (4,)."""
    size = LEGACY_THUMBNAIL_SIZE
    frequencies = np.arange(1, LEGACY_FREQUENCY_COUNT + 1)
    dct_basis = np.cos(np.pi * np.outer(frequencies, np.arange(size) + 0.5) / size)
    untrimmed = Image.fromarray(np.asarray(image.untrimmed_pixels))
    thumbnail = np.asarray(untrimmed.resize((size, size), Image.Resampling.BILINEAR))
    return np.packbits(dct_basis @ thumbnail @ dct_basis.T > 0).view("<u8")
