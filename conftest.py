"""Configuration shared by the tests and by nbval."""

import os
import tempfile

from pneumo_keras.startup import optimize_startup


def pytest_configure(config):
    """Isolate the session from the user's cache, data and studies."""
    optimize_startup()
    # With the user's cache, tests would reuse stored runs and never train.
    cache_directory = tempfile.TemporaryDirectory(prefix="pneumo-tests-")
    config.add_cleanup(cache_directory.cleanup)
    os.environ["PNEUMO_CACHE"] = cache_directory.name
    os.environ.pop("PNEUMO_DATA", None)
    os.environ.pop("PNEUMO_STUDIES", None)
