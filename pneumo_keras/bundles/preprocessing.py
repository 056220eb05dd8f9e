"""Convert an image file to a bundle's input: trim uniform borders, then resize to a square."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from pneumo_keras.data.images import open_image
from pneumo_keras.data.resizing import resize_image
from pneumo_keras.data.trimming import find_content_box

CHROMA_TOLERANCE = 10  # Euclidean distance in the CbCr plane
MAX_COLORED_FRACTION = 0.03


class PreprocessedImage(NamedTuple):
    """A model input, with the properties of its source file that OOD detection needs.

    Attributes:
        pixels: The trimmed and resized grayscale image, of shape (size, size).
        shorter_side: The shorter side of the trimmed image before resizing, in pixels.
        has_color_patches: Whether the file has colored regions, as a heat map overlay does.
        untrimmed_pixels: The resized image without trimming, for perceptual hashing. None unless requested.
        content_box: The left, top, right and bottom of `pixels` in the source image, as fractions of its size.
    """

    pixels: np.ndarray
    shorter_side: float
    has_color_patches: bool = False
    untrimmed_pixels: np.ndarray | None = None
    content_box: tuple[float, ...] = (0, 0, 1, 1)


def preprocess_file(
    path: Path, image_size: int, trim: bool = True, keep_untrimmed: bool = False, resize: str = "fast"
) -> PreprocessedImage:
    """Decode an image file and convert it to a model input.

    Args:
        path: The image file.
        image_size: The width and height of the result, in pixels.
        trim: Whether to remove uniform borders and detect color patches.
        keep_untrimmed: Whether to also return the untrimmed image.
        resize: The resize method.
    """
    with path.open("rb") as file:
        source = open_image(file)
        image = source.decode(image_size if resize == "fast" else None)
        box = find_content_box(np.asarray(image)) if trim else (0, 0, *image.size)
        content = image.crop(box)
        decoder_scale = max(source.size) / max(image.size)  # a large JPEG is decoded at a fraction of its size
        relative_box = np.array(box) / np.tile(image.size, 2)
        has_color_patches = False
        if trim and source.decode_color:
            has_color_patches = _has_color_patches(source.decode_color(), relative_box)
        return PreprocessedImage(
            pixels=resize_image(content, image_size, resize),
            shorter_side=decoder_scale * min(content.size),
            has_color_patches=has_color_patches,
            untrimmed_pixels=resize_image(image, image_size, resize) if keep_untrimmed else None,
            content_box=tuple(relative_box.tolist()),
        )


def stack_pixels(images: Sequence[PreprocessedImage]) -> np.ndarray:
    """Return the pixels of `images` as uint8 of shape (n, size, size), which is (0, 0, 0) for no images."""
    return np.stack([image.pixels for image in images]) if images else np.empty((0, 0, 0), "uint8")


def _has_color_patches(image: Image.Image, relative_box: np.ndarray) -> bool:
    """Detect chroma that is not a quadratic function of luma. A tint of the entire image is such a function."""
    box = tuple(relative_box * np.tile(image.size, 2))
    thumbnail = image.convert("RGB").resize((48, 48), Image.Resampling.NEAREST, box).convert("YCbCr")
    pixels = np.asarray(thumbnail, float).reshape(-1, 3)
    luma_powers = np.vander(pixels[:, 0] / 255, 3)
    chroma = pixels[:, 1:]
    fitted_chroma = luma_powers @ np.linalg.lstsq(luma_powers, chroma)[0]
    residuals = np.linalg.norm(chroma - fitted_chroma, axis=1)
    return bool((residuals > CHROMA_TOLERANCE).mean() > MAX_COLORED_FRACTION)
