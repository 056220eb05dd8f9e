"""Faster CPU implementations of Keras layers. Each wraps the built-in layers and uses their variables."""

import math
from collections.abc import Sequence

import keras
import tensorflow as tf
from keras import layers

from pneumo_keras.training.cpu_kernels import fused_ops, winograd

# With fewer channels, Winograd's transforms cost more than they save. With less work, so does compiling them.
WINOGRAD_MIN_CHANNELS = 32
WINOGRAD_MIN_MULTIPLICATIONS = 2_000_000  # per image and kernel position


class FusedBlock(layers.Layer):
    """Conv2D, BatchNormalization, ReLU, 2 x 2 max pooling and an optional Dropout."""

    def __init__(self, block: list[layers.Layer], precision: str) -> None:
        super().__init__(autocast=False)
        self.convolution, self.batch_norm = block[:2]
        has_dropout = type(block[-1]) is layers.Dropout and block[-1].rate > 0
        self.dropout = block[-1] if has_dropout else None
        self.precision = precision
        self.built = True

    def compute_output_spec(self, x: keras.KerasTensor, training: bool = False) -> keras.KerasTensor:
        """Infer the output's shape and dtype without tracing `call`."""
        batch_size, height, width, channel_count = self.convolution.compute_output_shape(x.shape)
        return keras.KerasTensor((batch_size, height // 2, width // 2, channel_count), self.precision)

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Apply the block, and update the moving statistics if `training`."""
        batch_norm = self.batch_norm
        x = _convolve(self.convolution, x, self.precision)
        # Batch normalization cancels the convolution's bias, so the bias affects only the moving mean.
        bias = tf.convert_to_tensor(self.convolution.bias) if self.convolution.use_bias else 0.0
        gamma = tf.convert_to_tensor(batch_norm.gamma)
        beta = tf.convert_to_tensor(batch_norm.beta)
        if not training:
            scale = gamma * tf.math.rsqrt(batch_norm.moving_variance + batch_norm.epsilon)
            shift = beta + (bias - batch_norm.moving_mean) * scale
            return fused_ops.scale_and_activate(fused_ops.pool_before_batch_norm(x, gamma), scale, shift)

        dropout_rate = self.dropout.rate if self.dropout else 0.0
        seed = tf.cast(self.dropout.seed_generator.next(), tf.uint32) if self.dropout else None
        beta += 0 * bias  # the gradient of the bias is zero, but optimizers warn if it is missing
        y, mean, variance = fused_ops.apply_training_block(x, gamma, beta, batch_norm.epsilon, dropout_rate, seed)
        _update_moving_statistics(batch_norm, mean + bias, variance)
        return y


class FastConvolution(layers.Layer):
    """A Conv2D in `precision` that accepts grayscale input, and avoids oneDNN's slow cases."""

    def __init__(self, convolution: layers.Conv2D, precision: str) -> None:
        super().__init__(autocast=False)
        self.convolution = convolution
        self.precision = precision
        self.built = True

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        """Infer the output's shape and dtype without tracing `call`."""
        return keras.KerasTensor(self.convolution.compute_output_shape(x.shape), self.precision)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """Apply the convolution, its bias and its activation."""
        x = _convolve(self.convolution, x, self.precision)
        if self.convolution.use_bias:
            x = tf.nn.bias_add(x, tf.cast(self.convolution.bias, self.precision))
        return self.convolution.activation(x)


class FusedBatchNorm(layers.Layer):
    """A BatchNormalization in a single TensorFlow kernel. Keras's makes a dozen passes over the feature map."""

    def __init__(self, batch_norm: layers.BatchNormalization) -> None:
        super().__init__(autocast=False)
        self.batch_norm = batch_norm
        self.built = True

    def compute_output_spec(self, x: keras.KerasTensor, training: bool = False) -> keras.KerasTensor:
        """Infer the output's shape and dtype without tracing `call`."""
        return keras.KerasTensor(x.shape, x.dtype)

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Normalize `x`, and update the moving statistics if `training`."""
        batch_norm = self.batch_norm
        variables = [batch_norm.gamma, batch_norm.beta]
        if not training:
            variables += [batch_norm.moving_mean, batch_norm.moving_variance]
        y, mean, unbiased_variance = tf.compat.v1.nn.fused_batch_norm(
            x, *map(tf.convert_to_tensor, variables), epsilon=batch_norm.epsilon, is_training=training
        )
        if training:
            variance = unbiased_variance * (1 - 1 / fused_ops.count_values_per_channel(x))
            _update_moving_statistics(batch_norm, mean, variance)
        return y


def benefits_from_winograd(convolution: layers.Conv2D) -> bool:
    """Return whether Winograd's algorithm applies to `convolution` and is faster than oneDNN."""
    if (convolution.kernel_size, convolution.strides, convolution.padding) != ((3, 3), (1, 1), "same"):
        return False
    _, height, width, _ = convolution.output.shape
    _, _, input_channels, output_channels = convolution.kernel.shape
    if height is None or width is None or min(input_channels, output_channels) < WINOGRAD_MIN_CHANNELS:
        return False
    return height * width * input_channels * output_channels >= WINOGRAD_MIN_MULTIPLICATIONS


def benefits_from_padding(convolution: layers.Conv2D, input_size: Sequence[int | None]) -> bool:
    """Return whether `convolution` needs a kernel gradient for an input that may be smaller than its kernel."""
    if not convolution.trainable or convolution.padding != "same":
        return False
    sizes = zip(input_size, convolution.kernel_size, strict=True)
    return any((size or 1) < kernel_size for size, kernel_size in sizes)


def _convolve_padded(x: tf.Tensor, kernel: tf.Tensor, strides: Sequence[int]) -> tf.Tensor:
    """Compute a "same" convolution by zero-padding `x` to the size of `kernel` and cropping the output.

    On AVX2, oneDNN computes the kernel gradient for a smaller input with its reference implementation, which is up to
    30 times slower. The appended zeros equal the implicit padding that they replace. Their count is a multiple of the
    stride, so that the leading padding, and therefore the position of each output, is unchanged.
    """
    paddings = []
    output_size = []
    for size, kernel_size, stride in zip(x.shape[1:3], kernel.shape[:2], strides, strict=True):
        paddings.append((0, math.ceil(max(0, kernel_size - size) / stride) * stride))
        output_size.append(math.ceil(size / stride))
    y = tf.nn.conv2d(tf.pad(x, [(0, 0), *paddings, (0, 0)]), kernel, strides, "SAME")
    return y[:, : output_size[0], : output_size[1]]


def _convolve(convolution: layers.Conv2D, x: tf.Tensor, precision: str) -> tf.Tensor:
    """Apply the kernel of `convolution`, without its bias and activation."""
    x = tf.cast(x, precision)
    kernel = tf.cast(convolution.kernel, precision)
    if x.shape[-1] == 1:  # one grayscale channel replaces any number of identical channels
        kernel = tf.reduce_sum(kernel, axis=2, keepdims=True)
    if precision == "float32" and benefits_from_winograd(convolution):
        return winograd.convolve(x, kernel)
    if x.shape[1:3].is_fully_defined() and benefits_from_padding(convolution, x.shape[1:3]):
        return _convolve_padded(x, kernel, convolution.strides)
    return tf.nn.conv2d(x, kernel, convolution.strides, convolution.padding.upper())


def _update_moving_statistics(batch_norm: layers.BatchNormalization, mean: tf.Tensor, variance: tf.Tensor) -> None:
    for variable, value in ((batch_norm.moving_mean, mean), (batch_norm.moving_variance, variance)):
        variable.assign(variable * batch_norm.momentum + value * (1 - batch_norm.momentum))
