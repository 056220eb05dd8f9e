"""Inference with OpenVINO."""

import subprocess
import sys

import keras
import numpy as np
from keras import layers

from pneumo_keras.training.backend import compile_with_openvino
from pneumo_keras.training.inference import convert_to_model_input

TELEMETRY_SCRIPT = """
import sys

def print_external_access(event, _arguments):
    if event.startswith(("socket.", "urllib.", "subprocess.")):
        print(event)

sys.addaudithook(print_external_access)
import pneumo_keras.openvino_runtime
print([name for name, module in sys.modules.items() if module and name.startswith("openvino_telemetry")])
"""
CONCURRENCY_SCRIPT = """
import threading, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from pneumo_keras.openvino_runtime import compile_network, openvino

def sum_outputs(_index):
    parameter = openvino.opset13.parameter([1, 4], openvino.Type.f32)
    infer_batch = compile_network(openvino.Model(openvino.opset13.relu(parameter), [parameter]))
    return infer_batch(np.ones((32, 4), "float32"))[0].sum()

# Force a thread switch at every function call, as may happen on a busy machine.
threading.setprofile(lambda frame, event, _: event == "call" and time.sleep(0.001))
print(sum(ThreadPoolExecutor(2).map(sum_outputs, range(2))))
"""


def test_compiled_model_matches_keras_in_float32(demo):
    convolution = layers.Conv2D(4, 3, kernel_initializer=keras.initializers.HeNormal(0))
    activations = [layers.Activation("silu"), layers.Activation("silu")]  # the first must not become an output
    model = keras.Sequential(
        [keras.Input((16, 16, 3)), layers.Rescaling(1 / 255), convolution, layers.BatchNormalization(), *activations]
    )
    images = convert_to_model_input(model, demo.pixels(16)[:45])
    np.testing.assert_allclose(compile_with_openvino(model)(images), model(images), atol=1e-5)


def test_import_sends_no_telemetry():
    assert subprocess.check_output([sys.executable, "-c", TELEMETRY_SCRIPT], text=True) == "[]\n"


def test_concurrent_first_use_does_not_deadlock():
    assert subprocess.check_output([sys.executable, "-c", CONCURRENCY_SCRIPT], text=True, timeout=120) == "256.0\n"
