"""Operations whose implementation depends on the Keras backend, TensorFlow or JAX."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from pneumo_keras.training.model_graph import flatten_layers, get_functional_model, is_built_in

ValueAndGradient = Callable[..., tuple[np.ndarray, np.ndarray]]

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    # TensorFlow warns about retracing, which every new model needs. In Jupyter its default handler also writes to
    # standard output, which would end up in the reports.
    tf.get_logger().setLevel(logging.WARNING if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "0" else logging.ERROR)
    tf.get_logger().handlers = [logging.StreamHandler()]
elif keras.backend.backend() == "jax":
    import jax


def is_tensorflow_backend() -> bool:
    """Return whether Keras runs on TensorFlow."""
    return keras.backend.backend() == "tensorflow"


def read_variable(variable: keras.Variable) -> np.ndarray:
    """Return the value of `variable` as a contiguous array that must not be modified, without a copy on a CPU."""
    return np.ascontiguousarray(variable.value.value() if is_tensorflow_backend() else variable.value)


def compile_with_openvino(model: keras.Model) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return a function that runs `model` on a batch with OpenVINO, or None if an operation is unsupported."""
    from pneumo_keras.openvino_runtime import compile_network, openvino

    input_spec = tf.TensorSpec((1, *model.input_shape[1:]))
    function = tf.function(lambda images: model(images), autograph=False).get_concrete_function(input_spec)
    try:
        # Without `output`, the converter also turns every SiLU activation into an output.
        infer_batch = compile_network(openvino.convert_model(function, output=function.outputs[0].name))
    except openvino.frontend.OpConversionFailure:
        return None
    return lambda images: infer_batch(images)[0]


def compile_value_and_gradient(function: Callable[..., Any], *example_arguments: np.ndarray) -> ValueAndGradient:
    """Compile `function` together with its gradient.

    Args:
        function: Maps batches to values of shape (batch_size, column_count).
        *example_arguments: Arrays with the dtypes and shapes of its arguments. The batch size may vary between calls.

    Returns:
        A function of NumPy arrays that returns the values, and the gradient of the sum of their first column with
        respect to the first argument.
    """
    if keras.backend.backend() == "jax":
        return _compile_with_jax(function)
    return _compile_with_tensorflow(function, example_arguments)


def _compile_with_jax(function: Callable[..., Any]) -> ValueAndGradient:
    def compute_total(*arguments: Any) -> tuple[Any, Any]:
        values = function(*arguments)
        return values[..., 0].sum(), values

    compiled_function = jax.jit(jax.grad(compute_total, has_aux=True))

    def call_with_arrays(*arguments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gradient, values = compiled_function(*arguments)
        return np.asarray(values), np.asarray(gradient)

    return call_with_arrays


def _compile_with_tensorflow(
    function: Callable[..., Any], example_arguments: tuple[np.ndarray, ...]
) -> ValueAndGradient:
    def compute_value_and_gradient(first_argument: Any, *other_arguments: Any) -> tuple[Any, Any]:
        with tf.GradientTape() as tape:
            tape.watch(first_argument)
            values = function(first_argument, *other_arguments)
            total = tf.reduce_sum(values[..., 0])
        return values, tf.convert_to_tensor(tape.gradient(total, first_argument))

    input_specs = [tf.TensorSpec((None, *example.shape[1:]), example.dtype) for example in example_arguments]
    compiled_function = tf.function(compute_value_and_gradient, autograph=False).get_concrete_function(*input_specs)

    def call_with_arrays(*arguments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradient = compiled_function(*map(tf.constant, arguments))
        return values.numpy(), gradient.numpy()

    return call_with_arrays


def configure_jit(model: keras.Model) -> bool | str:
    """Prepare `model` for XLA where that is beneficial, and return the `jit_compile` argument to train it with."""
    if is_tensorflow_backend():
        return False  # TensorFlow's XLA lacks the image warps, and its CPU convolutions are slow
    if keras.backend.backend() == "jax":
        # Keras marks the warping layers as unsupported because of TensorFlow, and one such layer disables compilation
        # of the whole model. JAX can compile them.
        for layer in flatten_layers(model):
            if ".image_preprocessing." in type(layer).__module__:
                layer.supports_jit = True
    return "auto"


def convert_to_backend_dataset(batches: keras.utils.PyDataset) -> Any:
    """Return `batches` in the most efficient form for `Model.fit`.

    Keras would wrap them in `tf.data.Dataset.from_generator`, which makes the C allocator return all freed memory to
    the operating system from then on. Allocating it again costs a tenth of every step.
    """
    if not is_tensorflow_backend():
        return batches
    first_batch = batches[0]
    dtypes = [tf.as_dtype(array.dtype) for array in first_batch]
    shapes = [(None, *array.shape[1:]) for array in first_batch]

    @tf.autograph.experimental.do_not_convert
    def load_batch(index: Any) -> tuple[Any, ...]:
        tensors = tf.numpy_function(batches.__getitem__, [index], dtypes)
        return tuple(tf.ensure_shape(tensor, shape) for tensor, shape in zip(tensors, shapes, strict=True))

    return tf.data.Dataset.range(len(batches)).map(load_batch).prefetch(2)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Disable TF32, with which recent GPUs round the factors of float32 products to 10 bits. Requires TensorFlow."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def build_on_cpu(build_model: Callable[[], keras.Model]) -> keras.Model:
    """Return a model to time on the CPU. Call it under `keras.device("cpu:0")`.

    A layer that `build_model` shares with a model on another device, such as a cached backbone, is replaced by an
    untrained copy.
    """
    model = build_model()
    if not is_tensorflow_backend():
        return model

    def is_on_cpu(layer: keras.Layer) -> bool:
        return all(weight.value.device.endswith("CPU:0") for weight in layer.weights)

    def copy_layer(layer: keras.Layer) -> keras.Layer:
        if is_built_in(layer) and not is_on_cpu(layer):
            return type(layer).from_config(layer.get_config())
        return layer

    graph = get_functional_model(model)
    if graph is None or is_on_cpu(model):
        return model
    return keras.models.clone_model(graph, clone_function=copy_layer, recursive=True)


def create_predictor(model: keras.Model) -> Callable[[np.ndarray], np.ndarray]:
    """Return `model.predict_on_batch`, without XLA on TensorFlow.

    Keras enables XLA for an uncompiled model whenever a GPU is visible, and XLA rejects variables on another device.
    """
    if is_tensorflow_backend():
        model.jit_compile = False
    return model.predict_on_batch
