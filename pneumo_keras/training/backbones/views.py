"""Views: reproducible transformations of a dataset's images."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from pneumo_keras.data.images import repeat_channels

# A view maps grayscale images of shape (count, size, size, 1) with values from 0 to 255 to images of the same shape
# and range. None is the identity.
View = Callable[[np.ndarray], Any] | None
CHUNK_SIZE = 64


def iterate_view_chunks(
    pixels: np.ndarray, view: View, channel_count: int, sample_index: int = 0, start_row: int = 0
) -> Iterator[np.ndarray]:
    """Yield `view` of `pixels` as model inputs, in chunks from `start_row`, which is a multiple of `CHUNK_SIZE`.

    Keras and NumPy are seeded from `sample_index` and the chunk's first row, so that a random view is reproducible.
    """
    for start in range(start_row, len(pixels), CHUNK_SIZE):
        images = pixels[start : start + CHUNK_SIZE, ..., None].astype("float32")
        if view is not None:
            [seed] = np.random.SeedSequence([sample_index, start]).generate_state(1)
            keras.utils.set_random_seed(int(seed >> 1))  # 31 bits, to fit a signed 32-bit integer
            images = keras.ops.convert_to_numpy(view(images)).astype("float32").reshape(images.shape)
        yield repeat_channels(images[..., 0], channel_count)
