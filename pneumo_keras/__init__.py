"""Reproduce studies of pneumonia in children's chest X-rays. For research and teaching, not for diagnosis."""

import os
import platform
import sys

import lazy_loader

from pneumo_keras.progress import configure_logging

__version__ = "0.8.1"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# TensorFlow disables oneDNN on CPUs without AVX-512. It reads this variable once, when it is imported.
if platform.machine() in ("x86_64", "AMD64") and "tensorflow" not in sys.modules:
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
# By default, the first process allocates all GPU memory, and a second notebook cannot start.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

configure_logging()
