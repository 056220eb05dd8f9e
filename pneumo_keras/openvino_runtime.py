"""The OpenVINO runtime, for inference with frozen backbones and bundles.

Import `openvino` only through this module, which disables its telemetry.
"""

import math
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np

# Importing OpenVINO sends a usage event. If its telemetry module is unavailable, it uses a stub that sends nothing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402

# OpenVINO initializes its NumPy bindings on first use, and deadlocks if two threads do so concurrently.
openvino.Tensor(np.zeros(1, "float32")).data.fill(0)

COMPILE_OPTIONS = {
    # The default on CPUs with bfloat16 would change the features by several percent.
    "INFERENCE_PRECISION_HINT": "f32",
    # With several streams, 8-bit weights are dequantized incorrectly in about one start in ten. Separately compiled
    # instances of the network provide the parallelism instead.
    "PERFORMANCE_HINT": "LATENCY",
    "NUM_STREAMS": "1",
    "ENABLE_CPU_PINNING": False,  # otherwise all instances are pinned to the same cores
}
MAX_INSTANCES = 4
IMAGES_PER_INSTANCE = 16  # a smaller batch does not justify compiling another instance


def compile_network(source: Path | openvino.Model) -> Callable[[np.ndarray], list[np.ndarray]]:
    """Return a function that maps a batch of images to the list of the network's outputs."""
    core = openvino.Core()
    network = core.read_model(source) if isinstance(source, Path) else source
    # A batch size of 1 keeps the feature maps in the CPU cache, and a static shape compiles to faster code.
    _, *image_dimensions = network.input().partial_shape
    network.reshape([1, *(dimension.get_length() for dimension in image_dimensions)])
    core_count = core.get_property("CPU", "RANGE_FOR_STREAMS")[1]
    max_instances = min(core_count, MAX_INSTANCES)
    options = COMPILE_OPTIONS | {"INFERENCE_NUM_THREADS": core_count // max_instances}

    @cache
    def get_instance(_index: int) -> openvino.CompiledModel:
        return core.compile_model(network, "CPU", options)

    def infer_batch(images: np.ndarray) -> list[np.ndarray]:
        # Each instance processes its own shard of the batch, so the cores need no synchronization.
        instance_count = min(max_instances, math.ceil(len(images) / IMAGES_PER_INSTANCE))
        instances = [get_instance(index) for index in range(instance_count)]
        with ThreadPoolExecutor(instance_count) as pool:
            outputs_by_shard = pool.map(_infer_shard, instances, np.array_split(images, instance_count))
        outputs_by_image = chain.from_iterable(outputs_by_shard)
        return [np.concatenate(output) for output in zip(*outputs_by_image, strict=True)]

    return infer_batch


def _infer_shard(instance: openvino.CompiledModel, images: np.ndarray) -> list[tuple[np.ndarray, ...]]:
    request = instance.create_infer_request()
    return [request.infer(image[None]).to_tuple() for image in images]
