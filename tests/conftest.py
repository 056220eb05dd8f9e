import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pneumo_keras.data import load_dataset
from pneumo_keras.paths import PROJECT_DIRECTORY
from pneumo_keras.training.backbones.weights import fetch_weights


def pytest_collection_finish():
    """Create two logical CPU devices before any test initializes TensorFlow."""
    if tf := sys.modules.get("tensorflow"):
        [cpu] = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@pytest.fixture(scope="session")
def demo():
    return load_dataset("demo")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("PNEUMO_TEST_DATA"):
        pytest.skip("PNEUMO_TEST_DATA does not name a directory of real radiographs")
    return Path(os.environ["PNEUMO_TEST_DATA"])


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """A directory in which the package's wheel is installed."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    target_directory = tmp_path_factory.mktemp("site")
    subprocess.run([*pip, "--no-compile", "--target", target_directory, PROJECT_DIRECTORY], check=True)
    return target_directory


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PNEUMO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def write_images(tmp_path):
    """Return a function that writes a distinct small image at each relative path, and returns their root."""
    random = np.random.RandomState(0)

    def write(*names):
        for name in names:
            path = tmp_path / "images" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.randint(0, 256, (40, 48), np.uint8)).save(path)
        return tmp_path / "images"

    return write


@pytest.fixture
def no_hub(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError("offline")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    fetch_weights.cache_clear()
