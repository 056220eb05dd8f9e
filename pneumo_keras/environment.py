"""Describe the library versions and the hardware of this process, without any path, user name or host name."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from pneumo_keras import __version__

RECORDED_LIBRARIES = (
    "keras",
    "keras-cv",
    "tensorflow",
    "tensorflow-cpu",
    "jax",
    "openvino",
    "numpy",
    "pillow",
    "scikit-learn",
    "scikit-image",
)


def get_versions() -> dict[str, str]:
    """Return the versions of this package, of Python, and of each installed library that can affect a result."""
    versions = {"pneumo_keras": __version__, "python": platform.python_version()}
    for name in RECORDED_LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def describe_machine() -> dict[str, Any]:
    """Return the operating system, the processor model and the core count."""
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    model_match = re.search(r"model name\s*: (.*)", cpuinfo)
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": model_match[1] if model_match else platform.processor(),
        "cores": os.cpu_count(),
    }
