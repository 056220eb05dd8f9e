"""ImageNet architectures in built-in Keras layers. Each function maps normalized images to the last feature map.

Layers are named after their tensors in the checkpoint. Strided convolutions have explicit, symmetric padding, as in
PyTorch, because Keras's "same" padding is asymmetric for them and would shift every feature.
"""

from collections.abc import Sequence
from itertools import count

from keras import KerasTensor as Tensor
from keras import layers

EFFICIENTNET_B4_STAGES = [  # block count, filters, kernel size, stride of the first block
    (2, 24, 3, 1),
    (4, 32, 3, 2),
    (4, 56, 5, 2),
    (6, 112, 3, 2),
    (6, 160, 5, 1),
    (8, 272, 5, 2),
    (2, 448, 3, 1),
]


def _convolve(
    x: Tensor, name: str, filters: int | None, kernel_size: int, stride: int = 1, use_bias: bool = False
) -> Tensor:
    """Apply a convolution, depthwise if `filters` is None. Its kernel is zero until the checkpoint is loaded."""
    if stride > 1 and kernel_size > 1:
        x = layers.ZeroPadding2D(kernel_size // 2)(x)
    options = {"strides": stride, "padding": "same" if stride == 1 else "valid", "use_bias": use_bias, "name": name}
    if filters is None:
        return layers.DepthwiseConv2D(kernel_size, depthwise_initializer="zeros", **options)(x)
    return layers.Conv2D(filters, kernel_size, kernel_initializer="zeros", **options)(x)


def _normalize(x: Tensor, name: str, activation: str | None = None) -> Tensor:
    x = layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=name)(x)
    return layers.Activation(activation)(x) if activation else x


def _apply_stem(x: Tensor, convolution_name: str, batch_norm_name: str) -> Tensor:
    x = _convolve(x, convolution_name, 64, 7, stride=2)
    x = _normalize(x, batch_norm_name, "relu")
    x = layers.ZeroPadding2D(1)(x)  # no value is negative after ReLU, so zeros do not change a maximum
    return layers.MaxPooling2D(3, 2)(x)


def _apply_dense_layer(x: Tensor, name: str) -> Tensor:
    y = _normalize(x, f"{name}.norm1", "relu")
    y = _convolve(y, f"{name}.conv1", 128, 1)
    y = _normalize(y, f"{name}.norm2", "relu")
    y = _convolve(y, f"{name}.conv2", 32, 3)
    return layers.Concatenate()([x, y])


def _apply_transition(x: Tensor, name: str) -> Tensor:
    x = _normalize(x, f"{name}.norm", "relu")
    x = _convolve(x, f"{name}.conv", x.shape[-1] // 2, 1)
    return layers.AveragePooling2D(2)(x)


def apply_densenet(x: Tensor, blocks: Sequence[int]) -> Tensor:
    """Apply a DenseNet whose dense blocks have the layer counts in `blocks`."""
    x = _apply_stem(x, "features.conv0", "features.norm0")
    for block, layer_count in enumerate(blocks, 1):
        for layer in range(1, layer_count + 1):
            x = _apply_dense_layer(x, f"features.denseblock{block}.denselayer{layer}")
        if block < len(blocks):
            x = _apply_transition(x, f"features.transition{block}")
    return _normalize(x, "features.norm5", "relu")


def _apply_squeeze_excitation(x: Tensor, name: str, reduced_filters: int) -> Tensor:
    gate = layers.GlobalAveragePooling2D(keepdims=True)(x)
    gate = _convolve(gate, f"{name}.conv_reduce", reduced_filters, 1, use_bias=True)
    gate = layers.Activation("silu")(gate)
    gate = _convolve(gate, f"{name}.conv_expand", x.shape[-1], 1, use_bias=True)
    gate = layers.Activation("sigmoid")(gate)
    return layers.Multiply()([x, gate])


def _apply_inverted_residual(
    x: Tensor, name: str, filters: int, kernel_size: int, stride: int, expansion: int
) -> Tensor:
    input_channels = x.shape[-1]
    batch_norm_names = (f"{name}.bn{number}" for number in count(1))
    y = x
    if expansion > 1:
        y = _convolve(y, f"{name}.conv_pw", input_channels * expansion, 1)
        y = _normalize(y, next(batch_norm_names), "silu")
    y = _convolve(y, f"{name}.conv_dw", None, kernel_size, stride)
    y = _normalize(y, next(batch_norm_names), "silu")
    y = _apply_squeeze_excitation(y, f"{name}.se", input_channels // 4)
    y = _convolve(y, f"{name}.conv_pwl" if expansion > 1 else f"{name}.conv_pw", filters, 1)
    y = _normalize(y, next(batch_norm_names))
    return layers.Add()([x, y]) if stride == 1 and input_channels == filters else y


def apply_efficientnet_b4(x: Tensor, stages: int = 7) -> Tensor:
    """Apply the first `stages` stages of EfficientNet-B4, and its final convolution if that is all of them."""
    x = _convolve(x, "conv_stem", 48, 3, stride=2)
    x = _normalize(x, "bn1", "silu")
    for stage, (block_count, filters, kernel_size, first_stride) in enumerate(EFFICIENTNET_B4_STAGES[:stages]):
        expansion = 1 if stage == 0 else 6
        for block in range(block_count):
            stride = first_stride if block == 0 else 1
            x = _apply_inverted_residual(x, f"blocks.{stage}.{block}", filters, kernel_size, stride, expansion)
    if stages < len(EFFICIENTNET_B4_STAGES):
        return x
    x = _convolve(x, "conv_head", 1792, 1)
    return _normalize(x, "bn2", "silu")


def _apply_residual_block(x: Tensor, name: str, filters: int, stride: int) -> Tensor:
    y = _convolve(x, f"{name}.conv1", filters, 3, stride)
    y = _normalize(y, f"{name}.bn1", "relu")
    y = _convolve(y, f"{name}.conv2", filters, 3)
    y = _normalize(y, f"{name}.bn2")
    if stride > 1:
        x = _convolve(x, f"{name}.downsample.0", filters, 1, stride)
        x = _normalize(x, f"{name}.downsample.1")
    return layers.Activation("relu")(layers.Add()([x, y]))


def apply_resnet18(x: Tensor, stages: int = 4) -> Tensor:
    """Apply the first `stages` stages of ResNet-18."""
    x = _apply_stem(x, "conv1", "bn1")
    for stage in range(1, stages + 1):
        filters = 32 * 2**stage
        x = _apply_residual_block(x, f"layer{stage}.0", filters, stride=1 if stage == 1 else 2)
        x = _apply_residual_block(x, f"layer{stage}.1", filters, stride=1)
    return x
