"""The interface that all image formats share, and the conversion of any bit depth to 8-bit grayscale."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

# Part of the cache key of every image that is not `is_decoder_independent`. Increment it when their pixels change.
DECODER_VERSION = 3
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in Pillow
NOMINAL_SPANS = (1, 2, 255, 1023, 4095, 16383, 65535)  # floats from 0 or -1 to 1, and 8 to 16 bits
MIN_FILLED_FRACTION = 2 / 3  # of a nominal span
# The gaps in the histogram beyond which values are outliers, as fractions of the 1st to 99th percentile range.
MARKER_GAP_FRACTION = 1 / 2
DEFECT_GAP_FRACTION = 1 / 32
MAX_DEFECTIVE_PIXELS = 2  # among the samples, at each end of the range
MIN_SAMPLES_PER_AXIS = 512


class NoImageError(ValueError):
    """The file is valid in its format but has no pixel data, as with a DICOM structured report."""


class ImageFile(NamedTuple):
    """An open image file whose header has been read and whose pixels have not been decoded.

    Attributes:
        size: The width and height in pixels.
        mode: The Pillow mode.
        decode: Returns the 8-bit grayscale image. Given a target size, it may decode at a reduced resolution.
        is_decoder_independent: Whether the file is 8-bit data that every `DECODER_VERSION` decodes identically.
        patient: The patient's id and name in the header. Either may be empty.
        decode_color: Returns the image before grayscale conversion, possibly downscaled. None if that is unavailable.
    """

    size: tuple[int, int]
    mode: str
    decode: Callable[[int | None], Image.Image]
    is_decoder_independent: bool = False
    patient: tuple[str, str] = ("", "")
    decode_color: Callable[[], Image.Image] | None = None


def convert_to_8_bit(values: np.ndarray, invert: bool = False) -> Image.Image:
    """Scale grayscale or color `values` of any type and range to 0-255 grayscale.

    With `invert`, low values are white. NaN and infinite values are black.
    """
    is_integer = values.dtype.kind in "iu"
    if values.ndim == 3:
        is_color = values.shape[2] >= 3
        values = values[..., :3] @ LUMA_WEIGHTS if is_color else values[..., 0]
        if is_integer:
            values = values.round()
    values = values.astype(np.result_type(values, "float32"))
    black_level, white_level = _select_display_range(values, is_integer)
    if invert:
        black_level, white_level = white_level, black_level
    values[~np.isfinite(values)] = black_level
    values -= black_level
    values *= 255 / (white_level - black_level)
    return Image.fromarray(values.clip(0, 255).round().astype("uint8"))


def _select_display_range(values: np.ndarray, is_integer: bool) -> tuple[float, float]:
    """Return the black and white levels: a nominal range if `values` mostly fill one, and otherwise their own range."""
    low, high = _find_inlier_range(values)
    span = high - low
    for nominal_span in NOMINAL_SPANS:
        if MIN_FILLED_FRACTION * nominal_span <= span <= nominal_span:
            span = nominal_span
    if is_integer:  # 8-bit data is never stretched, and neither is the noise of a blank image
        span = max(span, 255)
    if not span:
        return low, low + max(1, abs(low))
    has_offset = low < 0 or high > span
    return (low, low + span) if has_offset else (0, span)


def _find_inlier_range(values: np.ndarray) -> tuple[float, float]:
    """Return the lowest and the highest finite value that no gap in the histogram separates from the anatomy.

    Padding, burned-in markers and defective pixels lie beyond such a gap.
    """
    stride = max(1, min(values.shape) // MIN_SAMPLES_PER_AXIS)
    samples = values[::stride, ::stride]
    samples = np.sort(samples[np.isfinite(samples)])
    if not samples.size:
        return 0, 0
    # Padding and markers may cover any area, but each has a single, extreme value.
    interior = samples[(samples > samples[0]) & (samples < samples[-1])]
    tail_count = len(interior) // 100
    if not interior.size or interior[tail_count] == interior[-1 - tail_count]:
        return float(samples[0]), float(samples[-1])
    core_low, core_high = interior[tail_count], interior[-1 - tail_count]
    core_range = core_high - core_low
    inliers = _remove_beyond_gaps(samples, core_low, core_high, MARKER_GAP_FRACTION * core_range)
    defect_count = min(MAX_DEFECTIVE_PIXELS, (len(inliers) - 1) // 2)
    low, high = inliers[defect_count], inliers[-1 - defect_count]
    inliers = _remove_beyond_gaps(inliers, low, high, DEFECT_GAP_FRACTION * core_range)
    return float(inliers[0]), float(inliers[-1])


def _remove_beyond_gaps(sorted_values: np.ndarray, low: float, high: float, max_gap: float) -> np.ndarray:
    """Keep the values from `low` to `high`, and those that steps of at most `max_gap` connect to them."""
    gap_indices = np.flatnonzero(np.diff(sorted_values) > max_gap)
    start = gap_indices[sorted_values[gap_indices + 1] <= low].max(initial=-1) + 1
    stop = gap_indices[sorted_values[gap_indices] >= high].min(initial=len(sorted_values)) + 1
    return sorted_values[start:stop]
