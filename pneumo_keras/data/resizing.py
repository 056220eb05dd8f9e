"""The resize methods. A model must receive every image through the method that it was trained with."""

import numpy as np
from PIL import Image

from pneumo_keras.messages import InputError

RESIZE_METHODS = (
    "fast",  # as "antialiased", after decoding a large JPEG at a reduced scale
    "antialiased",  # bilinear over all the source pixels, as torchvision's Resize
    "bilinear",  # bilinear over the four nearest pixels, as tf.image.resize and image_dataset_from_directory
    "nearest",  # as keras.utils.load_img and ImageDataGenerator
)


def validate_resize_method(method: str) -> None:
    """Raise InputError unless `method` is one of `RESIZE_METHODS`."""
    if method not in RESIZE_METHODS:
        raise InputError(f"resize must be one of {', '.join(RESIZE_METHODS)}, not {method!r}.")


def resize_image(image: Image.Image, size: int, method: str) -> np.ndarray:
    """Resize an 8-bit grayscale `image` to uint8 of shape (size, size)."""
    if method != "bilinear":
        resampling = Image.Resampling.NEAREST if method == "nearest" else Image.Resampling.BILINEAR
        return np.asarray(image.resize((size, size), resampling))
    from scipy.ndimage import affine_transform  # slow to import, and the shipped model does not need it

    scale = np.array([image.height, image.width]) / size
    offset = (scale - 1) / 2  # aligns the pixels' centers
    return affine_transform(np.asarray(image), scale, offset, (size, size), order=1, mode="nearest")
