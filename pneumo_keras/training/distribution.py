"""Hardware detection and the distribution strategy: the devices, the number of replicas and the precision."""

import logging
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import keras

from pneumo_keras.messages import InputError
from pneumo_keras.processor import has_avx2, has_avx512, has_bfloat16
from pneumo_keras.training.backend import (
    is_tensorflow_backend,
)
from pneumo_keras.training.model_graph import flatten_layers, list_seed_generators

logger = logging.getLogger(__name__)

if is_tensorflow_backend():
    import tensorflow as tf
elif keras.backend.backend() == "jax":
    import jax

REPLICA_SEED_STRIDE = 1_000_003


@dataclass(frozen=True)
class Hardware:
    """The devices and the precision with which a job trains.

    `detect_hardware` returns the default for this machine. `Hardware()` trains Keras's built-in layers on one device.

    Attributes:
        devices: TensorFlow device names. Two or more train under a `MirroredStrategy`.
        is_cpu_optimized: Whether training replaces supported layers with faster CPU implementations.
        precision: The compute dtype of those implementations, "float32" or "bfloat16". Weights and batch
            normalization statistics are always float32.
    """

    devices: tuple[str, ...] = ()
    is_cpu_optimized: bool = False
    precision: str = "float32"

    @property
    def replica_count(self) -> int:
        """The number of model replicas among which each batch is divided."""
        return max(1, len(self.devices))

    def scope(self) -> AbstractContextManager[Any]:
        """Return the context manager in which to build and compile a model, like `tf.distribute.Strategy.scope`."""
        return nullcontext() if self.replica_count == 1 else _get_mirrored_strategy(self.devices).scope()


def detect_hardware() -> Hardware:
    """Detect the default hardware for training on this machine.

    Returns:
        On TensorFlow, all GPUs if there are any, and otherwise the optimized CPU path, in bfloat16 if the CPU supports
        it natively. On other backends, Keras's built-in layers on one device.
    """
    if not is_tensorflow_backend():
        return Hardware()
    if gpus := tf.config.list_logical_devices("GPU"):
        return Hardware(devices=tuple(gpu.name for gpu in gpus))
    return Hardware(is_cpu_optimized=True, precision="bfloat16" if has_bfloat16() else "float32")


def create_strategy() -> Any:
    """Create the `tf.distribute` strategy in whose scope to build and compile a model.

    Returns:
        A `MirroredStrategy` over all GPUs, or over all logical CPU devices if there is no GPU. With a single device,
        TensorFlow's default strategy, which has the same interface.

    Raises:
        InputError: If Keras's backend is not TensorFlow.
    """
    if not is_tensorflow_backend():
        raise InputError(f"create_strategy needs Keras's tensorflow backend, not {keras.backend.backend()}.")
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    if len(devices) == 1:
        return tf.distribute.get_strategy()
    return _get_mirrored_strategy([device.name for device in devices])


def _get_mirrored_strategy(device_names: Sequence[str]) -> Any:
    """Return the same strategy for "GPU:0" as for "/device:GPU:0"."""
    return _create_mirrored_strategy(tuple(tf.DeviceSpec.from_string(name).to_string() for name in device_names))


@cache  # a second strategy would reuse the first one's collective keys, and fail on a different model
def _create_mirrored_strategy(device_names: tuple[str, ...]) -> Any:
    return tf.distribute.MirroredStrategy(list(device_names))


class _PerReplicaSeedGenerator(keras.random.SeedGenerator):
    def next(self, ordered: bool = True) -> Any:
        seed = super().next(ordered)
        context = tf.distribute.get_replica_context()
        replica_id = tf.cast(context.replica_id_in_sync_group if context else 0, seed.dtype)
        return seed + replica_id * tf.constant([REPLICA_SEED_STRIDE, 0], seed.dtype)


def assign_replica_seeds(model: keras.Model) -> None:
    """Give each replica its own seeds. Keras mirrors them, so all would sample the same dropout and augmentation."""
    for generator in list_seed_generators(model):
        generator.__class__ = _PerReplicaSeedGenerator


def get_training_precision(model: keras.Model, hardware: Hardware) -> str:
    """Return the model's own dtype policies, such as "mixed_float16", or `hardware.precision` if it has none."""
    policies = {layer.dtype_policy.name for layer in flatten_layers(model) if hasattr(layer, "kernel")}
    return " ".join(sorted(policies - {"float32"})) or hardware.precision


def get_device_name() -> str:
    """Return the device and the backend for a run's metadata, such as "NVIDIA H100, jax"."""
    backend = keras.backend.backend()
    if backend == "jax" and jax.devices()[0].platform != "cpu":
        return f"{jax.devices()[0].device_kind}, jax"
    gpus = tf.config.list_physical_devices("GPU") if backend == "tensorflow" else []
    if gpus:
        details = tf.config.experimental.get_device_details(gpus[0])
        return f"{details.get('device_name', 'GPU')}, tensorflow"
    return f"{os.cpu_count()} CPU cores, {backend}"


def get_min_batch_size() -> int:
    """Return the smallest efficient batch size.

    Without AVX-512, oneDNN convolves a batch of one image hundreds of times more slowly than a batch of two.
    """
    uses_onednn = is_tensorflow_backend() and os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"
    return 2 if uses_onednn and not has_avx512() else 1


@cache  # warn once per process
def warn_if_onednn_disabled() -> None:
    """Warn if TensorFlow was imported before this package could set `TF_ENABLE_ONEDNN_OPTS`."""
    if has_avx2() and not has_avx512() and "TF_ENABLE_ONEDNN_OPTS" not in os.environ:
        logger.warning(
            "TensorFlow's oneDNN kernels are disabled. Import pneumo_keras before Keras to train several times faster."
        )
