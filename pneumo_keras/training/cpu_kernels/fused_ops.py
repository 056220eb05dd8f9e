"""Batch normalization, ReLU, 2 x 2 max pooling and dropout, fused into one differentiable TensorFlow operation.

On a CPU these layers take longer than the convolutions, because each reads and writes the whole feature map. Batch
normalization and ReLU are monotonic per channel, so pooling can run first and leave them a quarter of the values. XLA
fuses the remaining operations. Convolutions stay outside XLA, whose kernels are several times slower than oneDNN's.
"""

import math
from collections.abc import Callable

import tensorflow as tf

jit_compile = tf.function(jit_compile=True, autograph=False)

MAX_PIXELS_PER_PARTIAL_SUM = 16


def _to_float32(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32)


def count_values_per_channel(x: tf.Tensor) -> tf.Tensor:
    """Return batch_size * height * width as a float32 scalar."""
    return _to_float32(tf.reduce_prod(tf.shape(x)[:-1]))


def _reshape_to_windows(x: tf.Tensor) -> tf.Tensor:
    _, height, width, channel_count = x.shape
    return tf.reshape(x, [-1, height // 2, 2, width // 2, 2, channel_count])


def _split_window_corners(x: tf.Tensor) -> list[tf.Tensor]:
    """Return the four values of each pooling window, in row-major order and in float32."""
    windows = _reshape_to_windows(x)
    return [_to_float32(windows[:, :, row, :, column]) for row in (0, 1) for column in (0, 1)]


def _compute_partial_sums(compute_term: Callable[..., tf.Tensor], *feature_maps: tf.Tensor) -> tf.Tensor:
    """Sum `compute_term` over groups of pixels. The caller adds the groups outside XLA, whose reductions are slow."""
    _, height, width, channel_count = feature_maps[0].shape
    group_size = math.gcd(height * width, MAX_PIXELS_PER_PARTIAL_SUM)
    pixels = [tf.unstack(tf.reshape(x, [-1, group_size, channel_count]), axis=1) for x in feature_maps]
    return sum(compute_term(*map(_to_float32, values)) for values in zip(*pixels, strict=True))


@jit_compile
def _sum_values(x: tf.Tensor) -> tf.Tensor:
    return _compute_partial_sums(lambda value: value, x)


@jit_compile
def _sum_squared_deviations(x: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
    return _compute_partial_sums(lambda value: tf.square(value - mean), x)


@jit_compile
def _sum_weighted_deviations(weights: tf.Tensor, x: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
    return _compute_partial_sums(lambda weight, value: weight * (value - mean), weights, x)


def _generate_random_bits(x: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Return 32 random bits per element of `x`, by applying MurmurHash3's finalizer to a counter.

    XLA fuses this with its consumer, so the dropout mask is never stored.
    """
    counter = tf.reshape(tf.cast(tf.range(tf.size(x)), tf.uint32), tf.shape(x))
    bits = ((counter + seed[0]) * 0x9E3779B1) ^ seed[1]
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ tf.bitwise.right_shift(bits, shift)) * multiplier
    return bits


@jit_compile
def pool_before_batch_norm(x: tf.Tensor, gamma: tf.Tensor) -> tf.Tensor:
    """Return the maximum of each window, or its minimum in channels whose negative `gamma` reverses the order."""
    sign = tf.where(gamma < 0, -1.0, 1.0)
    top_left, top_right, bottom_left, bottom_right = (corner * sign for corner in _split_window_corners(x))
    maximum = tf.maximum(tf.maximum(top_left, top_right), tf.maximum(bottom_left, bottom_right))
    return tf.cast(maximum * sign, x.dtype)


@jit_compile
def scale_and_activate(
    x: tf.Tensor, scale: tf.Tensor, shift: tf.Tensor, dropout_rate: float = 0.0, seed: tf.Tensor | None = None
) -> tf.Tensor:
    """Scale and shift each channel, then apply ReLU and dropout."""
    y = tf.nn.relu(_to_float32(x) * scale + shift)
    if dropout_rate:
        is_kept = _generate_random_bits(y, seed) >= int(dropout_rate * 2**32)
        y = tf.where(is_kept, y * (1 / (1 - dropout_rate)), 0.0)
    return tf.cast(y, x.dtype)


@jit_compile
def _mask_gradient(upstream: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.where(y > 0, upstream, tf.zeros_like(upstream))  # y is zero wherever ReLU or dropout masked it


@jit_compile
def _find_pooling_indices(x: tf.Tensor, pooled: tf.Tensor) -> tf.Tensor:
    """Return the index of each pooled value in its window. Ties, common in bfloat16, go to the first, as in Keras."""
    corners = _split_window_corners(x)
    pooled = _to_float32(pooled)
    indices = 3
    for index in (2, 1, 0):
        indices = tf.where(corners[index] == pooled, index, indices)
    return tf.cast(indices, tf.int8)


@jit_compile
def _compute_input_gradient(
    x: tf.Tensor, indices: tf.Tensor, gradient: tf.Tensor, scale: tf.Tensor, slope: tf.Tensor, offset: tf.Tensor
) -> tf.Tensor:
    """Unpool `gradient * scale` to `indices`, and subtract `x * slope + offset`, the batch statistics' term."""
    window_indices = tf.constant([0, 1, 2, 3], tf.int8, shape=[2, 1, 2, 1])
    is_selected = indices[:, :, None, :, None] == window_indices
    unpooled = tf.where(is_selected, _to_float32(gradient)[:, :, None, :, None] * scale, 0.0)
    input_gradient = unpooled - _to_float32(_reshape_to_windows(x)) * slope - offset
    return tf.reshape(tf.cast(input_gradient, x.dtype), tf.shape(x))


def apply_training_block(
    x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float, dropout_rate: float, seed: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Apply the fused layers in training mode, and return their output and the batch's mean and variance."""
    detached_x = tf.stop_gradient(x)  # `compute_gradients` includes the gradient through the statistics
    mean = tf.reduce_sum(_sum_values(detached_x), axis=0) / count_values_per_channel(x)
    variance = tf.reduce_sum(_sum_squared_deviations(detached_x, mean), axis=0) / count_values_per_channel(x)
    inverse_std = tf.math.rsqrt(variance + epsilon)

    @tf.custom_gradient
    def apply_block(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tf.Tensor]]:
        scale = gamma * inverse_std
        pooled = pool_before_batch_norm(x, gamma)
        y = scale_and_activate(pooled, scale, beta - mean * scale, dropout_rate, seed)

        def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            gradient = _mask_gradient(upstream, y)
            gamma_gradient = tf.reduce_sum(_sum_weighted_deviations(gradient, pooled, mean), axis=0) * inverse_std
            beta_gradient = tf.reduce_sum(_sum_values(gradient), axis=0)
            dropout_scale = 1 / (1 - dropout_rate)
            value_count = count_values_per_channel(x)
            slope = dropout_scale * scale * inverse_std * gamma_gradient / value_count
            offset = dropout_scale * scale * beta_gradient / value_count - slope * mean
            indices = _find_pooling_indices(x, pooled)
            input_gradient = _compute_input_gradient(x, indices, gradient, dropout_scale * scale, slope, offset)
            return input_gradient, dropout_scale * gamma_gradient, dropout_scale * beta_gradient

        return y, compute_gradients

    return apply_block(x, gamma, beta), mean, variance
