"""Present a PIL image or an array as an image file, so that the same decoder scales and checks both."""

from dataclasses import dataclass
from io import BytesIO
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from pneumo_keras.messages import InputError

COLOR_CHANNEL_COUNTS = (3, 4)  # RGB and RGBA


@dataclass(frozen=True, eq=False)
class InMemoryImage:
    """An image with the part of `Path`'s interface that `predict` uses.

    Attributes:
        name: The image's name in the output table.
        values: The pixels, of shape (height, width), (height, width, 3) or (height, width, 4).
    """

    name: str
    values: np.ndarray

    def __str__(self) -> str:
        """Return `name`."""
        return self.name

    def open(self, _mode: str) -> BinaryIO:
        """Return the image as an uncompressed TIFF file, a format that stores every numeric dtype exactly."""
        import tifffile  # slow to import, and the command does not need it

        file = BytesIO()
        tifffile.imwrite(file, self.values, photometric="minisblack" if self.values.ndim == 2 else "rgb")
        file.seek(0)
        return file


def create_in_memory_image(image: Image.Image | np.ndarray, name: str) -> InMemoryImage:
    """Wrap `image` without modifying it. Raise `InputError` unless it is a single grayscale, RGB or RGBA image."""
    values = _convert_to_array(image, name) if isinstance(image, Image.Image) else image
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    is_color = values.ndim == 3 and values.shape[2] in COLOR_CHANNEL_COUNTS
    if not (values.ndim == 2 or is_color) or values.size == 0:
        raise InputError(
            f"{name} must have the shape (height, width) or (height, width, channels) with 1, 3 or 4 channels, "
            f"not {values.shape}. Unpack a batch, as in predict(*batch)."
        )
    if values.dtype.kind not in "buif":
        raise InputError(f"{name} must have an integer or floating-point dtype, not {values.dtype}.")
    return InMemoryImage(name, values)


def _convert_to_array(image: Image.Image, name: str) -> np.ndarray:
    try:
        image = ImageOps.exif_transpose(image)
    except (OSError, ValueError) as error:  # Pillow decodes lazily
        raise InputError(f"Cannot decode {name}: {error}") from error
    is_high_bit_depth = image.mode.startswith(("I", "F"))
    if is_high_bit_depth or (image.mode == "L" and not image.has_transparency_data):
        return np.asarray(image)
    return np.asarray(image.convert("RGBA"))  # the array of a palette or CMYK image does not hold RGB values
