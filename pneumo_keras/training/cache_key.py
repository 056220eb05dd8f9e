"""The cache key, which decides whether a stored run may be reused or resumed.

It changes whenever the result may. An unnecessary cache miss costs only time, and no record depends on the key.
"""

import hashlib
import os
import platform
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import fields
from functools import cache, partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from pneumo_keras.storage.hashing import compute_hash
from pneumo_keras.training.backbones.views import View
from pneumo_keras.training.backend import read_variable
from pneumo_keras.training.description import describe
from pneumo_keras.training.recipe import Job, get_metric_name

TRAINER_VERSION = 2  # increment it when the same job would train differently
PROBE_BATCH_SIZE = 2
_opened_paths: ContextVar[list[Any] | None] = ContextVar("opened_paths", default=None)


def compute_cache_key(job: Job, model: keras.Model, augmentation: keras.Layer | None) -> str:
    """Return the key of `job`, given its freshly built `model` and `augmentation`. The threshold is not part of it."""
    images = np.column_stack([job.dataset.pixel_keys, job.dataset.manifest.label])
    return compute_hash(
        describe_recipe(job, model, augmentation, job.step_count),
        job.split.seed,
        [images[rows].tolist() for rows in job.split.subsets.values()],
        [job.hardware.replica_count, job.hardware.is_cpu_optimized, job.hardware.precision],
        describe_environment(),
    )


def describe_recipe(job: Job, model: keras.Model, augmentation: keras.Layer | None, step_count: int) -> list[Any]:
    """Describe what `job` trains and how, for a run of `step_count` steps."""
    image_size, channel_count = model.input_shape[2:]
    layer_descriptions = [describe_layer(model, image_size, channel_count)]
    if augmentation is not None:
        augmentation(keras.Input((image_size, image_size, 1)))
        layer_descriptions.append(describe_layer(augmentation, image_size, 1))
    views = {id(view): view for view in job.recipe.views}
    return [
        layer_descriptions,
        [describe_view(view, image_size) for view in views.values()],
        describe(get_training_settings(job, step_count)),
        [get_metric_name(metric) for metric in job.recipe.metrics],
    ]


def describe_environment() -> list[Any]:
    """Return the versions on which descriptions and training results depend."""
    backend = keras.backend.backend()
    libraries = {name: sys.modules[name].__version__ for name in ("keras", "numpy", backend)}
    return [TRAINER_VERSION, platform.python_version_tuple()[:2], backend, libraries]


def get_training_settings(job: Job, step_count: int) -> dict[str, Any]:
    """Return the fields of `job.recipe`, except the augmentation and the threshold."""
    settings = {field.name: getattr(job.recipe, field.name) for field in fields(job.recipe)}
    del settings["augmentation"], settings["threshold"]
    return settings | {"optimizer": job.recipe.build_optimizer(step_count)}


def hash_weights(variables: Sequence[keras.Variable]) -> str:
    """Return the SHA-256 of the values of `variables`."""
    checksum = hashlib.sha256()
    for variable in variables:
        checksum.update(read_variable(variable).view("uint8").data)  # a buffer cannot have the dtype bfloat16
    return checksum.hexdigest()


def describe_layer(layer: keras.Layer, image_size: int, channel_count: int) -> list[Any]:
    """Describe a built layer or model by its configuration, code, variables and output in training mode."""
    call_layer = partial(layer, training=True)
    return [_describe_with_probe(layer, call_layer, image_size, channel_count), hash_weights(layer.variables)]


def describe_view(view: View, image_size: int) -> Any:
    """Describe a view by its code and its output."""
    return None if view is None else _describe_with_probe(view, view, image_size, 1)


def _describe_with_probe(value: Any, transform: Callable[..., Any], image_size: int, channel_count: int) -> Any:
    """Describe `value`, and if it reaches user code, also the output of `transform` and the files that it reads."""
    user_code: Counter[Any] = Counter()
    description = describe(value, user_code)
    if not user_code:  # built-in layers are determined by their configuration
        return description
    shape = (PROBE_BATCH_SIZE, image_size, image_size, channel_count)
    first_output = _run_probe(transform, shape)

    _install_audit_hook()
    opened_paths: list[Any] = []
    token = _opened_paths.set(opened_paths)
    try:
        second_output = _run_probe(transform, shape)
    finally:
        _opened_paths.reset(token)
    is_deterministic = first_output == second_output
    if isinstance(value, keras.Layer):  # include the attributes that the first call has set
        description = describe(value)
    return [description, first_output if is_deterministic else None, _hash_input_files(opened_paths)]


def _run_probe(transform: Callable[..., Any], shape: tuple[int, ...]) -> list[str]:
    """Return a projection of the output for each image of a fixed batch, rounded so that all CPUs agree on it."""
    generator = np.random.RandomState(0)
    images = generator.randint(0, 256, shape).astype("float32")
    keras.utils.set_random_seed(0)
    with keras.device("cpu:0"), keras.StatelessScope():  # the scope discards updates of statistics and seed states
        outputs = keras.ops.convert_to_numpy(transform(images)).astype("float64").reshape(len(images), -1)
    return [f"{projection:.5g}" for projection in outputs @ generator.rand(outputs.shape[1])]


@cache
def _install_audit_hook() -> None:
    def record_opened_path(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open":
            return
        paths = _opened_paths.get()
        if paths is not None:
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                paths.append(path)

    sys.addaudithook(record_opened_path)


def _hash_input_files(opened_paths: Sequence[Any]) -> list[Any]:
    """Hash the regular files among `opened_paths`, except source files, which Python opens for tracebacks."""
    paths = [Path(os.fsdecode(path)) for path in opened_paths]
    paths = [path for path in paths if path.suffix not in (".py", ".pyc") and path.is_file() and path.stat().st_size]
    return describe([path.read_bytes() for path in dict.fromkeys(paths)])
