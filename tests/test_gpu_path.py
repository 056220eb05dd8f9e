"""The GPU code path, simulated with logical CPU devices."""

import json
import os
import subprocess
import sys

import pytest

# Two logical CPU devices simulate GPUs. CPU:0 remains the host, on which latency is measured.
GPU_SCRIPT = """
import json, sys, types
from functools import partial
import pneumo_keras
import tensorflow as tf

list_physical_devices = tf.config.list_physical_devices
tf.config.set_logical_device_configuration(
    list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)
list_logical_devices = tf.config.list_logical_devices
gpus = list_logical_devices("CPU")[1:]
tf.config.list_logical_devices = lambda device_type=None: (
    gpus if device_type == "GPU" else list_logical_devices(device_type)
)
gpu = types.SimpleNamespace(device_type="GPU", name="/physical_device:GPU:0")
tf.config.list_physical_devices = lambda device_type=None: (
    list_physical_devices(device_type) + ([gpu] if device_type is None else [])
)

from pneumo_keras.studies import Report, find_study
from pneumo_keras.training.backbones.loading import ARCHITECTURES

# Shallow backbones take the same code path, and are traced in seconds rather than minutes.
ARCHITECTURES["densenet121"] = partial(ARCHITECTURES["densenet121"], blocks=(1, 1, 1, 1))
ARCHITECTURES["efficientnet_b4"] = partial(ARCHITECTURES["efficientnet_b4"], stages=1)

study_name = sys.argv[1]
parameters = json.loads(sys.argv[2])
with tf.device("CPU:1"):  # variables are placed on the first GPU by default
    definitions = find_study(study_name).load_definitions(image_size=32, epochs=1, seeds=[0, 1], **parameters)
    jobs = definitions["make_jobs"](definitions["dataset"])
    jobs[0].build()
jobs = [job for job in jobs if (job.name, job.split.name) == (jobs[0].name, jobs[0].split.name)]
evaluate_run = definitions["evaluate_corruptions"] if study_name == "efficientnet" else None
records = Report(study_name, definitions["dataset"], external="demo").train(jobs, evaluate_run)
print(json.dumps({
    "replicas": [job.hardware.replica_count for job in jobs],
    "latencies": records.models.latency_ms.tolist(),
    "subsets": sorted(set(records.predictions.subset)),
    "heat_map_cells": len(records.heat_maps),
}))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study_name", "parameters"),
    [
        ("small-cnn", {}),
        ("densenet", {"compare_settings": False}),
        ("efficientnet", {}),
        ("efficientnet", {"fresh_augmentation": True}),
        ("robust-cnn", {}),
    ],
)
def test_study_runs_on_two_simulated_gpus(study_name, parameters):
    command = [sys.executable, "-c", GPU_SCRIPT, study_name, json.dumps(parameters)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout.splitlines()[-1])
    assert result["replicas"] == [2, 2]
    assert min(result["latencies"]) > 0
    assert {"validation", "test", "external"} <= set(result["subsets"])
    assert result["heat_map_cells"] > 0


def test_import_enables_gpu_memory_growth():
    environment = {name: value for name, value in os.environ.items() if name != "TF_FORCE_GPU_ALLOW_GROWTH"}
    script = "import os, pneumo_keras; print(os.environ['TF_FORCE_GPU_ALLOW_GROWTH'])"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "true\n"
