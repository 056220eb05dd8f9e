"""Rewriting of a Keras model's graph for faster CPU training. The result shares the weights and is never saved.

Layers are matched by their exact type, because a subclass may compute anything.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import layers

from pneumo_keras.training.cpu_kernels.optimized_layers import (
    FastConvolution,
    FusedBatchNorm,
    FusedBlock,
    benefits_from_padding,
    benefits_from_winograd,
)
from pneumo_keras.training.model_graph import get_functional_model

# These are recreated in the compute dtype. Otherwise they would cast bfloat16 inputs to float32.
WEIGHTLESS_LAYERS = (layers.Add, layers.ZeroPadding2D, layers.MaxPooling2D)


def optimize_for_cpu(model: keras.Model, precision: str = "float32", is_grayscale: bool = False) -> keras.Model:
    """Return a model that computes the same function from the same variables, with supported layers replaced.

    Args:
        model: The model to optimize. A subclassed model is returned unchanged.
        precision: The compute dtype of the replacements, "float32" or "bfloat16".
        is_grayscale: Whether the channels of every input are identical. If so, the result may take one channel instead.
    """
    graph = get_functional_model(model)
    if graph is None:
        return model
    grayscale_layer = _find_grayscale_layer(graph) if is_grayscale else None
    inputs = keras.Input((*graph.input_shape[1:3], 1)) if grayscale_layer else None
    replacements = {
        layer.name: _optimize_layer(layer, precision, is_grayscale=layer is grayscale_layer)
        for layer in graph.operations
    }
    for block in _find_fusable_blocks(graph):
        replacements[block[0].name] = FusedBlock(block, precision)
        for layer in block[1:]:
            replacements[layer.name] = lambda x, **_: x

    def call_replacement(layer: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        replacement = replacements[layer.name]
        has_mask = keras.tree.flatten(kwargs.get("mask")) != [None]  # no replacement supports a mask
        if replacement is layer or has_mask:
            return layer(*args, **kwargs)
        kwargs.pop("mask", None)
        return replacement(*args, **kwargs)

    return keras.models.clone_model(graph, inputs, clone_function=lambda layer: layer, call_function=call_replacement)


def _optimize_layer(layer: keras.Operation, precision: str, is_grayscale: bool) -> keras.Operation:
    """Return a faster equivalent of a single layer, or `layer` itself if there is none."""
    if getattr(layer, "activity_regularizer", None):
        return layer
    if isinstance(layer, keras.Model):
        return optimize_for_cpu(layer, precision, is_grayscale)
    if _is_standard_batch_norm(layer):
        return FusedBatchNorm(layer)
    is_low_precision = precision != "float32"
    if _is_standard_convolution(layer):
        is_slow_in_onednn = layer.compute_dtype == "float32" and benefits_from_padding(layer, layer.input.shape[1:3])
        if is_grayscale or is_low_precision or is_slow_in_onednn or benefits_from_winograd(layer):
            return FastConvolution(layer, precision)
    if is_low_precision and (_is_standard_relu(layer) or type(layer) in WEIGHTLESS_LAYERS):
        return type(layer).from_config(layer.get_config() | {"dtype": precision, "name": None})
    return layer


def _is_standard_convolution(layer: Any) -> bool:
    return (
        type(layer) is layers.Conv2D
        and layer.groups == 1
        and layer.dilation_rate == (1, 1)
        and layer.data_format == "channels_last"
    )


def _is_standard_batch_norm(layer: Any) -> bool:
    return (
        type(layer) is layers.BatchNormalization
        and layer.output.ndim == 4
        and layer.axis in (-1, 3)
        and layer.center
        and layer.scale
        and layer.trainable
        and not layer.synchronized
        and not layer.get_config().get("renorm")
    )


def _is_standard_relu(layer: Any) -> bool:
    if type(layer) is layers.ReLU:
        return layer.max_value is None and not layer.negative_slope and not layer.threshold
    return type(layer) is layers.Activation and layer.activation is keras.activations.relu


def _is_fusable(convolution: Any, batch_norm: Any, activation: Any, pooling: Any) -> bool:
    return (
        _is_standard_convolution(convolution)
        and convolution.activation is keras.activations.linear
        and all(size and size % 2 == 0 for size in convolution.output.shape[1:3])
        and _is_standard_batch_norm(batch_norm)
        and _is_standard_relu(activation)
        and type(pooling) is layers.MaxPooling2D
        and (pooling.pool_size, pooling.strides, pooling.data_format) == ((2, 2), (2, 2), "channels_last")
    )


def _find_fusable_blocks(graph: keras.Model) -> Iterator[list[layers.Layer]]:
    """Yield each sequence of layers that a `FusedBlock` can replace."""
    successors = _find_sole_successors(graph)
    for layer in graph.layers:
        sequence = [layer]
        while len(sequence) < 5 and sequence[-1].name in successors:
            sequence.append(successors[sequence[-1].name])
        if len(sequence) >= 4 and _is_fusable(*sequence[:4]):
            ends_with_dropout = type(sequence[-1]) is layers.Dropout and sequence[-1].noise_shape is None
            yield sequence if ends_with_dropout else sequence[:4]


def _find_sole_successors(graph: keras.Model) -> dict[str, layers.Layer]:
    """Map the name of each layer whose output has exactly one consumer to that consumer.

    Both layers must be called once, without keyword arguments, and have no activity regularizer.
    """
    config = graph.get_config()
    consumer_names = defaultdict(list)
    called_once_names = set()
    for layer_config in config["layers"]:
        nodes = layer_config["inbound_nodes"]  # empty for the input layer
        if len(nodes) <= 1 and not any(value for node in nodes for value in node["kwargs"].values()):
            called_once_names.add(layer_config["name"])
        for producer_name in _iterate_producer_names(nodes):
            consumer_names[producer_name].append(layer_config["name"])

    output_names = set(keras.tree.flatten(config["output_layers"]))
    eligible_layers = {
        layer.name: layer
        for layer in graph.layers
        if layer.name in called_once_names and not layer.activity_regularizer
    }
    successors = {}
    for name in eligible_layers.keys() - output_names:
        consumers = consumer_names[name]
        if len(consumers) == 1 and consumers[0] in eligible_layers:
            successors[name] = eligible_layers[consumers[0]]
    return successors


def _iterate_producer_names(config: Any) -> Iterator[str]:
    """Yield the name of the layer that produces each serialized tensor in `config`."""
    if isinstance(config, dict) and "keras_history" in config:
        yield config["keras_history"][0]
    elif isinstance(config, dict):
        yield from _iterate_producer_names(list(config.values()))
    elif isinstance(config, list | tuple):
        for item in config:
            yield from _iterate_producer_names(item)


def _preserves_identical_channels(layer: Any) -> bool:
    if type(layer) is layers.Rescaling:
        return np.isscalar(layer.scale) and np.isscalar(layer.offset)
    if type(layer) is layers.ZeroPadding2D:
        return layer.data_format == "channels_last"
    return type(layer) is layers.LayerNormalization and not layer.weights


def _find_grayscale_layer(model: keras.Model) -> layers.Layer | None:
    """Return the first convolution, or the nested model that contains it, if identical channels reach it."""
    graph = get_functional_model(model)
    if graph is None:
        return None
    successors = _find_sole_successors(graph)
    layer = successors.get(graph.layers[0].name)
    while layer is not None and _preserves_identical_channels(layer):
        layer = successors.get(layer.name)
    if isinstance(layer, keras.Model):
        return layer if _find_grayscale_layer(layer) else None
    return layer if _is_standard_convolution(layer) else None
