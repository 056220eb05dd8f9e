"""A 3 x 3 convolution with a quarter of the multiplications, by Winograd's algorithm (Lavin and Gray, 2016).

Convolving three weights with a tile of four pixels is a product of polynomials. The product has six coefficients, so
its values at six interpolation points determine it: six multiplications instead of twelve. In two dimensions that is
36 instead of 144, and the sum over the input channels makes each of the 36 a matrix product.

Each one-dimensional transform is compiled separately. If two were compiled together, XLA would recompute the first
for every output of the second.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from pneumo_keras.training.cpu_kernels.fused_ops import jit_compile

# The last point is always infinity. Magnitudes near 1 minimize the rounding error of the powers.
INTERPOLATION_POINTS = [0, 1, -1, 1 / 2, -2, 2]


def _build_vandermonde_matrix(tile_size: int, coefficient_count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at the points. At infinity that is its leading coefficient."""
    finite_rows = np.vander(INTERPOLATION_POINTS[: tile_size + 1], coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


def _build_tile_matrix(tile_size: int, halo: int) -> np.ndarray:
    """Return a row per point, and a column per pixel of a tile that is extended by `halo` (0 or 1) on each side."""
    if halo:
        return np.linalg.inv(_build_vandermonde_matrix(tile_size, tile_size + 2)).T
    return _build_vandermonde_matrix(tile_size, tile_size)


def _build_kernel_matrix(tile_size: int) -> np.ndarray:
    """Return the matrix that maps a kernel's nine weights to its values at the pairs of points."""
    vandermonde = _build_vandermonde_matrix(tile_size, 3)
    return np.kron(vandermonde, vandermonde).astype("float32")


def _combine_linearly(matrix: np.ndarray, tensors: list[tf.Tensor], new_axis: int) -> tf.Tensor:
    """Stack, along `new_axis`, the linear combination of `tensors` for each row of `matrix`."""
    shape = [1] * (tensors[0].shape.rank + 1)
    shape[new_axis] = len(matrix)
    columns = matrix.T.astype("float32")
    return sum(
        tf.expand_dims(tensor, new_axis) * column.reshape(shape)
        for tensor, column in zip(tensors, columns, strict=True)
    )


def _slice_with_padding(x: tf.Tensor, axis: int, start: int, count: int, step: int = 1) -> tf.Tensor:
    """Return `count` elements along `axis`, with zeros for indices that are out of bounds."""
    stop = start + (count - 1) * step + 1
    leading_padding = max(0, -start)
    paddings = [(0, 0)] * x.shape.rank
    paddings[axis] = (leading_padding, max(0, stop - x.shape[axis]))
    slices = [slice(None)] * axis + [slice(leading_padding + start, leading_padding + stop, step)]
    return tf.pad(x, paddings)[tuple(slices)]


@jit_compile
def _transform_axis(x: tf.Tensor, tile_size: int, halo: int, axis: int, new_axis: int) -> tf.Tensor:
    """Divide `axis` into tiles, and put each tile's values at the points along `new_axis`."""
    tile_count = math.ceil(x.shape[axis] / tile_size)
    pixels = [_slice_with_padding(x, axis, start, tile_count, tile_size) for start in range(-halo, tile_size + halo)]
    return _combine_linearly(_build_tile_matrix(tile_size, halo), pixels, new_axis)


@jit_compile
def _transform_axis_transposed(x: tf.Tensor, tile_size: int, halo: int, axis: int, new_axis: int) -> tf.Tensor:
    """Map the points along `axis` to each tile's pixels along `new_axis`, which follows the axis of the tiles."""
    matrix = _build_tile_matrix(tile_size, halo).T
    points = tf.unstack(x, axis=axis)
    if not halo:
        return _combine_linearly(matrix, points, new_axis)
    # A tile's halo pixels are added to the edge pixels of the adjacent tiles. The leading halo pixel depends only on
    # the first point, and the trailing one only on the last point.
    tile_axis = new_axis - 1
    tile_count = points[0].shape[tile_axis]
    from_next_tile = _slice_with_padding(points[0], tile_axis, 1, tile_count)
    from_previous_tile = _slice_with_padding(points[-1], tile_axis, -1, tile_count)
    halo_columns = np.zeros((tile_size, 2))
    halo_columns[-1, 0] = matrix[0, 0]
    halo_columns[0, 1] = matrix[-1, -1]
    matrix = np.hstack([matrix[1:-1], halo_columns])
    return _combine_linearly(matrix, [*points, from_next_tile, from_previous_tile], new_axis)


def _transform_to_points(x: tf.Tensor, tile_size: int, halo: int) -> tf.Tensor:
    """Map (batch_size, height, width, channels) to (pairs of points, tiles of all images, channels)."""
    x = _transform_axis(x, tile_size, halo, axis=1, new_axis=0)
    x = _transform_axis(x, tile_size, halo, axis=3, new_axis=1)
    return tf.reshape(x, [(tile_size + 2) ** 2, -1, x.shape[-1]])


def _transform_to_pixels(x: tf.Tensor, tile_size: int, halo: int, height: int, width: int) -> tf.Tensor:
    """Apply the transpose of `_transform_to_points`. Each of the two is therefore the other's gradient."""
    row_count = math.ceil(height / tile_size)
    column_count = math.ceil(width / tile_size)
    channel_count = x.shape[-1]
    x = tf.reshape(x, [tile_size + 2, tile_size + 2, -1, row_count, column_count, channel_count])
    x = _transform_axis_transposed(x, tile_size, halo, axis=1, new_axis=4)
    x = _transform_axis_transposed(x, tile_size, halo, axis=0, new_axis=2)
    return tf.reshape(x, [-1, row_count * tile_size, column_count * tile_size, channel_count])[:, :height, :width]


@jit_compile
def _transform_kernel(kernel: tf.Tensor, tile_size: int) -> tf.Tensor:
    weights = tf.unstack(tf.reshape(kernel, [9, *kernel.shape[2:]]))
    return _combine_linearly(_build_kernel_matrix(tile_size), weights, new_axis=0)


@tf.custom_gradient
def convolve(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tuple[tf.Tensor, tf.Tensor]]]:
    """Compute `tf.nn.conv2d(x, kernel, 1, "SAME")` for a 3 x 3 kernel in float32."""
    _, height, width, _ = x.shape
    tile_size = 5 if height % 5 == width % 5 == 0 else 4  # larger tiles are less accurate, and no faster
    input_points = _transform_to_points(x, tile_size, halo=1)
    kernel_points = _transform_kernel(kernel, tile_size)

    def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        product_gradient = _transform_to_points(upstream, tile_size, halo=0)
        input_points_gradient = tf.matmul(product_gradient, kernel_points, transpose_b=True)
        kernel_points_gradient = tf.matmul(input_points, product_gradient, transpose_a=True)
        input_gradient = _transform_to_pixels(input_points_gradient, tile_size, halo=1, height=height, width=width)
        kernel_gradient = tf.tensordot(_build_kernel_matrix(tile_size).T, kernel_points_gradient, 1)
        return input_gradient, tf.reshape(kernel_gradient, kernel.shape)

    y = _transform_to_pixels(input_points @ kernel_points, tile_size, halo=0, height=height, width=width)
    return y, compute_gradients
