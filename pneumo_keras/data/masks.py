"""Detect segmentation masks and blank images. Unlike a radiograph, they consist of a few gray levels."""

import io
import math

import numpy as np
from PIL import Image

from pneumo_keras.data.images import open_image
from pneumo_keras.data.pixels import ImageFile
from pneumo_keras.data.trimming import find_content_box

DOMINANT_LEVEL_COUNT = 8
# A radiograph has other levels than the dominant ones in at least these fractions of its pixels.
MIN_SHADED_CONTENT_FRACTION = 0.25  # of the trimmed image. The rest allows for a mask's blurred or compressed edges
MIN_SHADED_IMAGE_FRACTION = 0.03  # of the entire image. The rest allows for a caption on a blank image
DECODE_SIZE = 256
# A JPEG file decodes fastest to the means of its 8 x 8 blocks. In a mask, only those on an edge have other levels.
PREVIEW_SIZE = 14
MAX_SHADED_PREVIEW_FRACTION = 2 / 3

MAX_ALWAYS_DECODED_PIXELS = 512 * 512
BYTE_PERIOD = 12  # a multiple of the usual sizes of an uncompressed pixel
MAX_EDGE_BYTES_PER_LINE = 48
MAX_VARYING_BYTE_FRACTION = 0.25


def is_mask_or_blank(image_file: ImageFile, content: bytes) -> bool:
    """Return whether `image_file`, whose bytes are `content`, is a mask or a blank image."""
    if _is_too_detailed(content, pixel_count=math.prod(image_file.size)):
        return False
    try:
        if _compute_shaded_fraction(image_file.decode(PREVIEW_SIZE)) > MAX_SHADED_PREVIEW_FRACTION:
            return False
        image = open_image(io.BytesIO(content)).decode(DECODE_SIZE)
    except (OSError, ValueError):  # reported when the pixels are needed, as for the files that are not decoded here
        return False
    shaded_fraction = _compute_shaded_fraction(image)
    if shaded_fraction < MIN_SHADED_IMAGE_FRACTION:
        return True
    if shaded_fraction >= MIN_SHADED_CONTENT_FRACTION:
        return False
    trimmed_image = image.crop(find_content_box(np.asarray(image)))  # a radiograph may be mostly padding
    return _compute_shaded_fraction(trimmed_image) < MIN_SHADED_CONTENT_FRACTION


def _is_too_detailed(content: bytes, pixel_count: int) -> bool:
    """Rule out a mask without decoding, which for a large radiograph takes many times longer than hashing it.

    A uniform region takes few bytes or repeats them, so the bytes that vary in a mask's file are those of its edges.
    """
    if pixel_count <= MAX_ALWAYS_DECODED_PIXELS:
        return False
    file_bytes = np.frombuffer(content, "uint8")
    varying_byte_count = np.count_nonzero(file_bytes[BYTE_PERIOD:] != file_bytes[:-BYTE_PERIOD])
    max_edge_bytes = MAX_EDGE_BYTES_PER_LINE * math.sqrt(pixel_count)
    return bool(varying_byte_count > max(max_edge_bytes, MAX_VARYING_BYTE_FRACTION * len(content)))


def _compute_shaded_fraction(image: Image.Image) -> float:
    """Return the fraction of pixels whose gray level is not among the `DOMINANT_LEVEL_COUNT` most frequent."""
    pixel_counts = sorted(image.histogram(), reverse=True)
    return sum(pixel_counts[DOMINANT_LEVEL_COUNT:]) / sum(pixel_counts)
