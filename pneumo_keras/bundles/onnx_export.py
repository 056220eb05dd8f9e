"""Export a Keras model to ONNX, with 8-bit weight quantization if that meets the target file size."""

import io
import math
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import keras
import numpy as np
import onnx
from onnx import helper, numpy_helper

from pneumo_keras.training.model_graph import ModelParts, flatten_layers, split_at_feature_map

TARGET_FILE_BYTES = 5e6
FEATURE_GRID_SIZE = 5


def needs_quantization(model: keras.Model) -> bool:
    """Return whether the weights fit in `TARGET_FILE_BYTES` as int8 but not as float32."""
    parameter_count = model.count_params()
    return parameter_count < TARGET_FILE_BYTES < 4 * parameter_count


def _quantize_kernel(kernel: np.ndarray, output_axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 values from -127 to 127, and the scale of each output channel."""
    reduction_axes = tuple(axis for axis in range(kernel.ndim) if axis != output_axis)
    scales = (np.abs(kernel).max(axis=reduction_axes, keepdims=True) / 127).clip(min=1e-30)
    return (kernel / scales).round().astype("int8"), scales.astype("float32")


def quantize_weights(model: keras.Model) -> None:
    """Round the convolution kernels in place to their int8 values, so that `model` matches its ONNX file."""
    for layer in flatten_layers(model):
        if type(layer) is keras.layers.Conv2D:
            quantized, scales = _quantize_kernel(keras.ops.convert_to_numpy(layer.kernel), output_axis=3)
            layer.kernel.assign(quantized * scales)


def split_at_ood_features(model: keras.Model) -> ModelParts:
    """Split `model` at the feature map that the OOD detector reads. The parts share their layers with `model`."""
    return split_at_feature_map(model, min_size=max(2, model.input_shape[1] // 8))


def write_onnx(model: keras.Model, path: Path) -> None:
    """Write an ONNX model with the input `pixels` and the outputs `probability` and `features`.

    The features, for OOD detection, are an intermediate feature map that is average-pooled to a grid. A late feature
    map is invariant to everything except the disease, whereas an intermediate one still encodes the spatial layout.
    """
    backbone, head = split_at_ood_features(model)
    pixels = keras.Input(model.input_shape[1:], name="pixels")
    feature_map = backbone(pixels)
    pool_size = math.ceil(feature_map.shape[1] / FEATURE_GRID_SIZE)
    features = keras.layers.AveragePooling2D(pool_size, padding="same")(feature_map)
    serving_model = keras.Model(pixels, {"features": features, "probability": head(feature_map)})
    serving_model(np.zeros((2, *model.input_shape[1:]), "float32"))  # Keras only exports a model that has been called
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        serving_model.export(str(path), format="onnx", verbose=False)
    if needs_quantization(model):
        onnx_model = onnx.load(path)
        _convert_kernels_to_int8(onnx_model.graph)
        onnx.save(onnx_model, path)


def _convert_kernels_to_int8(graph: onnx.GraphProto) -> None:
    """Replace each already quantized float kernel with an int8 tensor and a DequantizeLinear node.

    Batch normalization folding has only rescaled each output channel, which preserves the int8 values.
    """
    kernel_names = {node.input[1] for node in graph.node if node.op_type == "Conv"}
    kernel_tensors = [tensor for tensor in graph.initializer if tensor.name in kernel_names]
    for tensor in kernel_tensors:
        name = tensor.name
        kernel = numpy_helper.to_array(tensor)
        quantized, scales = _quantize_kernel(kernel, output_axis=0)
        is_lossless = np.all(np.abs(quantized * scales - kernel) <= 0.01 * scales)
        if is_lossless:
            tensor.CopyFrom(numpy_helper.from_array(quantized, f"{name}.levels"))
            graph.initializer.append(numpy_helper.from_array(scales.ravel(), f"{name}.step"))
            graph.node.insert(0, helper.make_node("DequantizeLinear", [tensor.name, f"{name}.step"], [name], axis=0))
