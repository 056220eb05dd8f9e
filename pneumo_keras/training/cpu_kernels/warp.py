"""An XLA-compiled affine warp for Keras's geometric augmentation layers, which still sample their own transforms."""

from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from pneumo_keras.training.cpu_kernels.fused_ops import jit_compile
from pneumo_keras.training.model_graph import flatten_layers

GEOMETRIC_LAYERS = (layers.RandomRotation, layers.RandomZoom, layers.RandomTranslation, layers.RandomShear)


def _reflect_coordinates(coordinates: tf.Tensor, size: int) -> tf.Tensor:
    """Map `coordinates` into the range from 0 to `size - 1`, as `fill_mode="reflect"` does."""
    coordinates -= 2 * size * tf.floor(coordinates * (0.5 / size))
    coordinates = tf.where(coordinates >= size, 2 * size - 1 - coordinates, coordinates)
    return tf.clip_by_value(coordinates, 0, size - 1)


@jit_compile
def _warp_images(images: tf.Tensor, transforms: tf.Tensor) -> tf.Tensor:
    """Resample `images` bilinearly. A row of `transforms` maps output coordinates to input coordinates."""
    _, height, width, channel_count = images.shape
    x = tf.range(width, dtype=tf.float32)
    y = tf.range(height, dtype=tf.float32)[:, None]
    coefficients = transforms[:, :, None, None]
    source_x = _reflect_coordinates(coefficients[:, 0] * x + coefficients[:, 1] * y + coefficients[:, 2], width)
    source_y = _reflect_coordinates(coefficients[:, 3] * x + coefficients[:, 4] * y + coefficients[:, 5], height)
    left = tf.minimum(tf.floor(source_x), width - 2)
    top = tf.minimum(tf.floor(source_y), height - 2)

    pixels = tf.reshape(images, [-1, channel_count])
    image_indices = tf.range(tf.shape(images)[0])[:, None, None]
    top_left_indices = (image_indices * height + tf.cast(top, tf.int32)) * width + tf.cast(left, tf.int32)
    top_left, top_right, bottom_left, bottom_right = (
        tf.gather(pixels, top_left_indices + offset) for offset in (0, 1, width, width + 1)
    )

    x_fraction = (source_x - left)[..., None]
    y_fraction = (source_y - top)[..., None]
    top_values = top_left + (top_right - top_left) * x_fraction
    bottom_values = bottom_left + (bottom_right - bottom_left) * x_fraction
    return top_values * (1 - y_fraction) + bottom_values * y_fraction


class CompiledWarpBackend:
    """A proxy for a preprocessing layer's `backend` that overrides `image.affine_transform`."""

    def __init__(self, wrapped_backend: Any) -> None:
        self.wrapped_backend = wrapped_backend
        self.image = SimpleNamespace(affine_transform=lambda images, transform, **_: _warp_images(images, transform))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped_backend, name)


def optimize_augmentation(augmentation: keras.Layer) -> None:
    """Switch the geometric layers that have Keras's default interpolation and fill to the compiled warp, in place."""
    for layer in flatten_layers(augmentation):
        if type(layer) in GEOMETRIC_LAYERS:
            settings = (layer.interpolation, layer.fill_mode, layer.data_format, layer.compute_dtype)
            if settings == ("bilinear", "reflect", "channels_last", "float32"):
                layer.backend = CompiledWarpBackend(layer.backend)
