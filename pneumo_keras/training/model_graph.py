"""Inspection and splitting of a Keras model's graph. Access to Keras's private layer attributes belongs here."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
from keras import layers
from keras.src.models import Functional

from pneumo_keras.messages import InputError

ModelParts = tuple[keras.Model, keras.Model]  # the backbone and the head


class _CutPoint(NamedTuple):
    """A tensor through which every path from the input to the output passes."""

    tensor: keras.KerasTensor
    previous_operations: list[keras.Operation]
    next_operation: keras.Operation


def flatten_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Return `layer` and all its sublayers, recursively."""
    return layer._flatten_layers()


def list_seed_generators(layer: keras.Layer) -> list[keras.random.SeedGenerator]:
    """Return the seed generators of `layer` and of all its sublayers."""
    return [generator for sublayer in flatten_layers(layer) for generator in sublayer._seed_generators]


def is_built_in(layer: keras.Layer) -> bool:
    """Return whether the class of `layer` is defined by Keras or KerasHub."""
    return type(layer).__module__.startswith(("keras.", "keras_hub."))


def get_optimizer_settings(optimizer: keras.Optimizer) -> tuple[dict[str, Any], list[str]]:
    """Return the config of `optimizer` with its schedule unserialized, and the names excluded from weight decay."""
    if getattr(optimizer, "_exclude_from_weight_decay", None):
        raise InputError("Each run builds new variables, so give exclude_from_weight_decay var_names, not var_list.")
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    excluded_names = [pattern.pattern] if pattern else []
    if not callable(optimizer._learning_rate):
        return optimizer.get_config(), excluded_names
    without_schedule = object.__new__(type(optimizer))  # a custom schedule may not be serializable
    vars(without_schedule).update(vars(optimizer), _learning_rate=None)
    return without_schedule.get_config() | {"learning_rate": optimizer._learning_rate}, excluded_names


def get_functional_model(model: keras.Model) -> Any:
    """Return the Functional model that implements `model`, or None for a subclass, which has no static graph."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    return graph if type(graph) is Functional else None


def _list_nodes(graph: Functional) -> list[Any]:
    """Return the nodes of `graph` in topological order. A node is one call of a layer or operation."""
    depths = sorted(graph._nodes_by_depth, reverse=True)
    return [node for depth in depths for node in graph._nodes_by_depth[depth]]


def describe_topology(graph: Functional) -> list[Any]:
    """Describe each node and the outputs of `graph`, referring to tensors by node index rather than by name."""
    label_by_tensor_id: dict[int, str] = {}
    first_index_by_operation_id: dict[int, int] = {}
    node_descriptions: list[Any] = []

    def replace_tensors(structure: Any) -> Any:
        return keras.tree.map_structure(lambda item: label_by_tensor_id.get(id(item), item), structure)

    for index, node in enumerate(_list_nodes(graph)):
        if node.is_input:
            node_descriptions.append([node.outputs[0].shape, node.outputs[0].dtype])
        else:
            # A shared layer is described at its first call, and by that call's index afterwards.
            first_index = first_index_by_operation_id.setdefault(id(node.operation), index)
            operation = node.operation if first_index == index else first_index
            kwargs = {name: value for name, value in node.arguments.kwargs.items() if value is not None}
            node_descriptions.append([operation, replace_tensors(node.arguments.args), replace_tensors(kwargs)])
        for output_index, tensor in enumerate(node.outputs):
            label_by_tensor_id[id(tensor)] = f"step {index}.{output_index}"
    return [node_descriptions, replace_tensors(graph.outputs)]


def _find_cut_points(graph: Functional) -> Iterator[_CutPoint]:
    """Yield the cut points of `graph` in topological order."""
    nodes = _list_nodes(graph)
    last_use_by_tensor_id = {id(tensor): index for index, node in enumerate(nodes) for tensor in node.input_tensors}
    last_use = 0  # the index of the last node that consumes an output of an earlier node than the current one
    for index, node in enumerate(nodes[:-1]):
        if last_use <= index and len(node.outputs) == 1:
            previous_operations = [previous_node.operation for previous_node in nodes[: index + 1]]
            yield _CutPoint(node.outputs[0], previous_operations, nodes[index + 1].operation)
        for tensor in node.outputs:
            last_use = max(last_use, last_use_by_tensor_id.get(id(tensor), 0))


def _split_at_tensor(graph: Functional, tensor: keras.KerasTensor) -> ModelParts:
    """Return the models before and after `tensor`, which share their layers with `graph`."""
    return keras.Model(graph.inputs[0], tensor), keras.Model(tensor, graph.outputs[0])


def _is_cacheable(operation: keras.Operation, is_inference_mode: bool) -> bool:
    """Return whether `operation` is known to have no trainable weights, updated statistics or random output."""
    if not isinstance(operation, keras.Layer):
        return True
    if list_seed_generators(operation) and not is_inference_mode:  # `trainable = False` does not disable dropout
        return False
    for layer in flatten_layers(operation):
        if not is_built_in(layer) or type(layer) is layers.Lambda:
            return False
        if layer.trainable and (layer._trainable_variables or type(layer) is layers.BatchNormalization):
            return False
    return True


def split_frozen_backbone(model: keras.Model) -> ModelParts | None:
    """Split `model` into its longest frozen, deterministic prefix and the head.

    Returns None if no such prefix has weights, or if `model` is a subclass.
    """
    graph = get_functional_model(model)
    if graph is None:
        return None
    # Keras itself passes training=False to a layer with that default, so it is the user's choice only for a model.
    inference_mode_ids = {
        id(node.operation)
        for node in _list_nodes(graph)
        if isinstance(node.operation, keras.Model) and node.arguments.kwargs.get("training") is False
    }
    backbone_output = None
    for tensor, operations, _ in _find_cut_points(graph):
        if not all(_is_cacheable(operation, id(operation) in inference_mode_ids) for operation in operations):
            break
        if any(getattr(operation, "weights", None) for operation in operations):
            backbone_output = tensor
    return None if backbone_output is None else _split_at_tensor(graph, backbone_output)


def split_at_feature_map(model: keras.Model, min_size: int = 2) -> ModelParts:
    """Split `model` at its last feature map with a height of at least `min_size`, even inside a nested model."""
    graph = get_functional_model(model)
    cut_points = list(_find_cut_points(graph)) if graph else []
    feature_maps = [point for point in cut_points if point.tensor.ndim == 4 and point.tensor.shape[1] >= min_size]
    if not feature_maps:
        raise InputError("Heat maps and bundles need a Functional or Sequential model with a feature map.")
    tensor, _, next_operation = feature_maps[-1]
    if not isinstance(next_operation, keras.Model):
        return _split_at_tensor(graph, tensor)

    nested_backbone, nested_head = split_at_feature_map(next_operation, min_size)
    backbone = keras.Model(graph.inputs[0], nested_backbone(tensor))
    nested_output = next(point.tensor for point in cut_points if point.previous_operations[-1] is next_operation)
    _, outer_head = _split_at_tensor(graph, nested_output)
    return backbone, keras.Sequential([keras.Input(backbone.output_shape[1:]), nested_head, outer_head])


def remove_sigmoid(model: keras.Model) -> keras.Model:
    """Return a clone of `model` that outputs the logit, whose gradient does not vanish when the sigmoid saturates."""
    graph = get_functional_model(model)
    output_layer = graph.outputs[0]._keras_history.operation

    def call_layer(layer: keras.Operation, *args: keras.KerasTensor, **kwargs: object) -> keras.KerasTensor:
        if layer is output_layer and isinstance(layer, keras.Model):
            return remove_sigmoid(layer)(*args, **kwargs)
        if layer is output_layer and getattr(layer, "activation", None) is keras.activations.sigmoid:
            if type(layer) is layers.Activation:
                return layers.Identity()(args[0])
            linear_layer = type(layer).from_config(layer.get_config() | {"activation": None})
            logit = linear_layer(*args)
            linear_layer.set_weights(layer.get_weights())
            return logit
        return layer(*args, **kwargs)

    return keras.models.clone_model(graph, clone_function=lambda layer: layer, call_function=call_layer)
