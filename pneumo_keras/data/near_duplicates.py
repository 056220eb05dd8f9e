"""Detect near-duplicates: copies of an image that were resized, recompressed, padded or changed in contrast."""

from collections.abc import Iterator

import numpy as np
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pneumo_keras.data.trimming import find_content_box

# Bundles store these hashes, so a change to their computation needs a new bundle format.
HASH_VERSION = 1  # part of the cache key
THUMBNAIL_SIZE = 96
FREQUENCY_COUNT = 24  # per axis, which gives 576 bits
# The spread of a line's gray levels, as a fraction of the image's, at which the line's weight is minimal and full.
LINE_SPREAD_RANGE = (0.05, 0.11)
MIN_LINE_WEIGHT = 0.001
MAX_HAMMING_DISTANCE = 80
# Two hashes at MAX_HAMMING_DISTANCE agree on a sample with a probability of 2.6%, and on no sample with one of 2e-6.
BIT_SAMPLE_SIZE = 24
BIT_SAMPLE_COUNT = 500


def compute_perceptual_hash(pixels: np.ndarray) -> np.ndarray:
    """Return the signs of the trimmed image's low-frequency DCT coefficients, packed as uint64 of shape (9,)."""
    content = Image.fromarray(pixels).crop(find_content_box(pixels))
    thumbnail = np.asarray(content.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR), "float32")
    thumbnail = thumbnail - thumbnail.mean()
    thumbnail /= 1 + _compute_spread(thumbnail.ravel(), tail_fraction=0.02)
    coefficients = _build_dct_basis(thumbnail) @ thumbnail @ _build_dct_basis(thumbnail.T).T
    return np.packbits(coefficients > 0).view("<u8")


def _build_dct_basis(lines: np.ndarray) -> np.ndarray:
    """Return the DCT basis for an axis on which each of `lines` is as wide as its weight.

    Recompression can decide whether a nearly uniform line is trimmed, which would shift all other lines. Such a line
    therefore has almost no weight, and the weight rises continuously with the spread of the line's gray levels.
    """
    weights = np.interp(_compute_spread(lines, tail_fraction=0.15), LINE_SPREAD_RANGE, (MIN_LINE_WEIGHT, 1))
    centers = (weights.cumsum() - weights / 2) / weights.sum()
    frequencies = np.arange(1, FREQUENCY_COUNT + 1)
    return weights * np.cos(np.pi * np.outer(frequencies, centers))


def _compute_spread(values: np.ndarray, tail_fraction: float) -> np.ndarray:
    """Return the range of `values` along the last axis, without the lowest and the highest `tail_fraction`."""
    sorted_values = np.sort(values)  # several times faster than np.quantile on short rows
    tail_count = int(tail_fraction * values.shape[-1])
    return sorted_values[..., -1 - tail_count] - sorted_values[..., tail_count]


def match_hashes(
    query_hashes: np.ndarray, reference_hashes: np.ndarray, max_distance: int = MAX_HAMMING_DISTANCE
) -> np.ndarray:
    """Return a boolean mask of the `query_hashes` that are within `max_distance` bits of a reference hash."""
    reference_hashes = np.asfortranarray(reference_hashes)
    is_matched = [(_compute_distances(query, reference_hashes) <= max_distance).any() for query in query_hashes]
    return np.array(is_matched, bool)


def group_near_duplicates(hashes: np.ndarray) -> np.ndarray:
    """Return a group number per hash, which it shares with all its near-duplicates.

    Locality-sensitive hashing avoids comparing all pairs: only hashes that agree on a sample of bits are compared.
    """
    hash_count = len(hashes)
    bits = np.unpackbits(hashes.view("uint8").T.copy(), axis=0)
    bit_weights = 2 ** np.arange(BIT_SAMPLE_SIZE, dtype="int32")
    random_state = np.random.RandomState(0)
    groups = np.arange(hash_count)
    for _ in range(BIT_SAMPLE_COUNT):
        buckets = np.einsum("b,bh->h", bit_weights, bits[random_state.permutation(len(bits))[:BIT_SAMPLE_SIZE]])
        for first, second in _iterate_candidate_pairs(buckets.astype("int64"), groups):
            distances = np.bitwise_count(hashes.take(first, axis=0) ^ hashes.take(second, axis=0)).sum(axis=1)
            is_match = (distances <= MAX_HAMMING_DISTANCE) & (groups[first] != groups[second])
            if is_match.any():
                edges = (groups[first[is_match]], groups[second[is_match]])
                graph = coo_array((np.ones(is_match.sum()), edges), shape=(hash_count, hash_count))
                groups = connected_components(graph, directed=False)[1][groups]
    return groups


def _iterate_candidate_pairs(buckets: np.ndarray, groups: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices of all pairs in one bucket and in different groups, in batches of under `len(groups)`."""
    sort_keys = buckets * len(groups) + groups
    order = np.argsort(sort_keys)
    sort_keys = sort_keys[order]
    buckets = np.append(buckets[order], -1)  # the sentinel ends the last bucket
    first = np.flatnonzero(buckets[:-1] == buckets[1:])
    second = np.searchsorted(sort_keys, sort_keys[first], side="right")  # skips the rest of the group
    while (is_candidate := buckets[first] == buckets[second]).any():
        first, second = first[is_candidate], second[is_candidate]
        yield order[first], order[second]
        second += 1


def _compute_distances(query: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return the Hamming distance from `query` to each of `hashes`, which are fastest in column-major order."""
    distances = np.zeros(len(hashes), "uint16")
    for word, column in zip(query, hashes.T, strict=True):
        distances += np.bitwise_count(column ^ word)
    return distances
