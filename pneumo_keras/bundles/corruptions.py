"""Random image transforms that generate the OOD detector's training data.

The detector learns to reject corruptions and to accept benign transforms. Changing the order of the random draws
changes the detector of every exported bundle.
"""

import io
from collections.abc import Callable

import numpy as np
from numpy.random import RandomState
from PIL import Image, ImageDraw, ImageFilter, ImageOps

Transform = Callable[[Image.Image, RandomState], Image.Image]

BENIGN_TRANSFORM_PROBABILITY = 0.6


def _crop_relative(image: Image.Image, size_fractions: np.ndarray, positions: np.ndarray) -> Image.Image:
    """Crop to `size_fractions` of (width, height), at `positions` from 0 (left, top) to 1 (right, bottom)."""
    top_left = positions * (1 - size_fractions) * image.size
    bottom_right = top_left + size_fractions * image.size
    return image.crop((*top_left, *bottom_right))


def crop_partially(image: Image.Image, rng: RandomState) -> Image.Image:
    """Crop to 30 to 60% of the width, the height or both, usually at an edge."""
    size_fractions = rng.uniform(0.3, 0.6, 2)
    if rng.rand() < 0.7:  # a strip, such as the left half
        size_fractions[rng.randint(2)] = 1
    positions = rng.choice([0, 0.5, 1], 2, p=[0.45, 0.1, 0.45])
    return _crop_relative(image, size_fractions, positions)


def rotate_randomly(image: Image.Image, rng: RandomState) -> Image.Image:
    """Rotate by a multiple of 90 degrees, or by an arbitrary angle of at least 40 degrees."""
    angle = rng.choice([90, 180, 270, rng.uniform(40, 320)])
    return image.rotate(angle, Image.Resampling.BILINEAR, expand=True)


def invert_gray_levels(image: Image.Image, _rng: RandomState) -> Image.Image:
    """Invert the gray levels."""
    return ImageOps.invert(image)


def reduce_resolution(image: Image.Image, rng: RandomState) -> Image.Image:
    """Downsample to 10 to 25% of the shorter side, then upsample to the original size."""
    thumbnail_size = round(min(image.size) * rng.uniform(0.1, 0.25))
    upsampling = rng.choice([Image.Resampling.NEAREST, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
    thumbnail = image.resize((thumbnail_size, thumbnail_size), Image.Resampling.BILINEAR)
    return thumbnail.resize(image.size, int(upsampling))


def binarize_image(image: Image.Image, rng: RandomState) -> Image.Image:
    """Blur and binarize, so that the result resembles a segmentation mask."""
    blur_radius = image.width * rng.uniform(0.01, 0.04)
    blurred = np.asarray(image.filter(ImageFilter.GaussianBlur(blur_radius)))
    is_dark = blurred < np.quantile(blurred, rng.uniform(0.3, 0.6))
    is_foreground = is_dark if rng.rand() < 0.7 else ~is_dark
    return Image.fromarray(np.uint8(255) * is_foreground)


def add_border(image: Image.Image, rng: RandomState) -> Image.Image:
    """Pad two to four edges with one gray level, each by up to 20% of the width."""
    border_widths = rng.uniform(0, 0.2, 4) * image.width
    is_padded = rng.permutation([1, 1, *rng.randint(2, size=2)])
    gray_level = int(rng.choice([0, 255, rng.randint(256)]))
    return ImageOps.expand(image, tuple((border_widths * is_padded).astype(int)), gray_level)


def add_marker(image: Image.Image, rng: RandomState) -> Image.Image:
    """Draw a text marker or a filled square near a corner."""
    marker_size = image.height * rng.uniform(0.03, 0.1)
    corner = rng.randint(2, size=2)
    inset = rng.uniform(0.04, 0.14, 2)
    x, y = (np.abs(corner - inset) * image.size).tolist()
    gray_level = int(rng.choice([255, 255, 0]))
    image = image.copy()
    canvas = ImageDraw.Draw(image)
    if rng.rand() < 0.3:
        half_size = marker_size / 2
        canvas.rectangle((x - half_size, y - half_size, x + half_size, y + half_size), gray_level)
    else:
        text = rng.choice(["R", "L", "AP", "SUPINE"])
        canvas.text((x, y), text, gray_level, anchor="mm", font_size=max(1, marker_size))
    return image


def compress_jpeg(image: Image.Image, rng: RandomState) -> Image.Image:
    """Compress as JPEG at a quality of 50 to 95."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=int(rng.randint(50, 96)))
    return Image.open(buffer)


def crop_margins(image: Image.Image, rng: RandomState) -> Image.Image:
    """Crop to 88 to 100% of the width and height."""
    return _crop_relative(image, rng.uniform(0.88, 1, 2), rng.rand(2))


def apply_benign_transforms(image: Image.Image, rng: RandomState) -> Image.Image:
    """Apply a random subset of the transforms that must not cause a rejection."""
    for transform in (crop_margins, add_marker, add_border, compress_jpeg):
        if rng.rand() < BENIGN_TRANSFORM_PROBABILITY:
            image = transform(image, rng)
    return image


# The keys are the OOD class names that scope.npz stores.
CORRUPTIONS: dict[str, Transform] = {
    "partial": crop_partially,
    "turned": rotate_randomly,
    "inverted": invert_gray_levels,
    "blurred": reduce_resolution,
    "mask": binarize_image,
}
