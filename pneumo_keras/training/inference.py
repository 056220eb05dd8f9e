"""Batched inference with a Keras model, or a part of one, on cached images or features."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import keras
import numpy as np

from pneumo_keras.data.images import repeat_channels
from pneumo_keras.progress import create_progress_bar
from pneumo_keras.training.backend import compile_with_openvino, create_predictor
from pneumo_keras.training.distribution import detect_hardware, get_min_batch_size

BatchFunction = Callable[[np.ndarray], np.ndarray]

INPUT_VALUES_PER_BATCH = 8 * 224 * 224 * 3  # the feature maps of such a batch fit in the CPU cache
MIN_BATCH_SIZE = 8
MAX_BATCH_SIZE = 256
OPENVINO_BREAK_EVEN_IMAGES = 300  # up to this count, compiling takes longer than it saves

# This holds only the most recent model, because each entry has a copy of the weights.
_openvino_predictors: dict[str, BatchFunction | None] = {}


def convert_to_model_input(model: keras.Model, pixels: np.ndarray) -> np.ndarray:
    """Convert grayscale `pixels` of shape (count, height, width) to a batch with the channels of `model`."""
    return repeat_channels(pixels, model.input_shape[-1])


def _iterate_batch_outputs(function: BatchFunction, items: np.ndarray, model: keras.Model) -> Iterator[np.ndarray]:
    batch_size = INPUT_VALUES_PER_BATCH // math.prod(model.input_shape[1:])
    batch_size = min(MAX_BATCH_SIZE, max(MIN_BATCH_SIZE, batch_size))
    for batch in np.split(items, range(batch_size, len(items), batch_size)):
        padded_batch = batch if len(batch) >= get_min_batch_size() else np.concatenate([batch, batch])
        yield function(padded_batch)[: len(batch)]


def apply_in_batches(function: BatchFunction, items: np.ndarray, model: keras.Model) -> np.ndarray:
    """Apply `function` to `items` in batches whose size suits the input shape of `model`."""
    return np.concatenate(list(_iterate_batch_outputs(function, items, model)))


def apply_with_progress_bar(
    function: BatchFunction, items: np.ndarray, model: keras.Model, description: str
) -> np.ndarray:
    """Do the same as `apply_in_batches`, with a progress bar."""
    outputs = []
    with create_progress_bar(description, len(items)) as progress_bar:
        for batch_output in _iterate_batch_outputs(function, items, model):
            outputs.append(batch_output)
            progress_bar.update(len(batch_output))
    return np.concatenate(outputs)


def predict_rows(model: keras.Model, inputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the probability of pneumonia for `inputs[rows]`, which are uint8 pixels or, for a head, features."""
    predict_batch = create_predictor(model)

    def predict_batch_rows(batch_rows: np.ndarray) -> np.ndarray:
        batch = inputs[batch_rows]
        batch = convert_to_model_input(model, batch) if batch.dtype == np.uint8 else batch.astype("float32")
        return predict_batch(batch)[:, 0]

    return apply_with_progress_bar(predict_batch_rows, rows, model, "predicting")


def create_fast_predictor(model: keras.Model, model_key: str, image_count: int) -> BatchFunction:
    """Return a function that runs `model` on a batch, with OpenVINO on a CPU if `image_count` justifies compiling.

    `model_key` identifies the model and its weights, so that consecutive calls share one compilation.
    """
    is_worth_compiling = image_count > OPENVINO_BREAK_EVEN_IMAGES and detect_hardware().is_cpu_optimized
    if is_worth_compiling and model_key not in _openvino_predictors:
        _openvino_predictors.clear()
        _openvino_predictors[model_key] = compile_with_openvino(model)
    return _openvino_predictors.get(model_key) or partial(apply_in_batches, create_predictor(model), model=model)
