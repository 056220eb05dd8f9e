"""Save the training state after each epoch, so that a resumed run has the same result as an uninterrupted one.

Keras's `BackupAndRestore` omits the state of callbacks, and `Model.fit` resets it. A resumed run would lose the best
weights and the `wait` counter of `EarlyStopping`.
"""

import json
import logging
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from pneumo_keras.storage.atomic_write import write_atomically

logger = logging.getLogger(__name__)

# Callback attributes that are derived again for each call of `fit`. Keras negates `min_delta`, for example.
EXCLUDED_ATTRIBUTES = {"min_delta", "append", "append_header", "filename", "filepath", "log_dir"}


class Checkpoint(keras.callbacks.Callback):
    """Restore the training state from `path` when training begins, and save it there after each epoch.

    It must follow the tracked callbacks in the callback list, because they reset their state in `on_train_begin` and
    update it in `on_epoch_end`. The file is an `.npz` archive of the state as JSON and the arrays that it refers to.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._state, self._arrays = _read_checkpoint(path)

    @property
    def history(self) -> list[dict[str, float]]:
        """The logs of each completed epoch."""
        return self._state["history"]

    @property
    def is_stopped(self) -> bool:
        """Whether a callback stopped training in the last completed epoch."""
        return self._state["stopped"]

    def track_state(self, model: keras.Model, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        """Track the weights, seed generators and optimizer of the compiled `model`, and the state of `callbacks`."""
        self._variables = [*model.variables, *model.optimizer.variables]
        self._callbacks = callbacks

    def on_train_begin(self, logs: Any = None) -> None:
        """Restore the tracked state if the run is being resumed."""
        if not self.history:
            return
        values = _deserialize_value(self._state["variables"], self._arrays)
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)
        for callback, attributes in zip(self._callbacks, self._state["callbacks"], strict=True):
            for name, value in attributes.items():
                vars(callback)[name] = _deserialize_value(value, self._arrays)
        self._arrays.clear()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Record the epoch's start time and learning rate."""
        self._start_time = time.perf_counter()
        self._learning_rate = float(keras.ops.convert_to_numpy(self.model.optimizer.learning_rate))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Append `logs` to the history and write the checkpoint."""
        seconds = time.perf_counter() - self._start_time
        metrics = {name: np.asarray(value).squeeze().tolist() for name, value in logs.items()}  # scalars or vectors
        self.history.append({"epoch": epoch + 1, **metrics, "learning_rate": self._learning_rate, "seconds": seconds})
        self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        arrays: dict[str, np.ndarray] = {}
        values = [keras.ops.convert_to_numpy(variable.value) for variable in self._variables]
        self._state["stopped"] = self.model.stop_training
        self._state["variables"] = _serialize_value(values, arrays)
        self._state["callbacks"] = [_serialize_callback(callback, arrays) for callback in self._callbacks]
        with write_atomically(self.path) as staging_path, staging_path.open("wb") as file:
            np.savez(file, allow_pickle=False, state=json.dumps(self._state), **arrays)


def _read_checkpoint(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the state and its arrays, or the initial state if the file is missing or corrupt."""
    try:
        with path.open("rb") as file, np.load(file) as archive:
            arrays = dict(archive)
        state = json.loads(arrays.pop("state").item())
        return state, arrays
    except FileNotFoundError:
        pass
    except (zipfile.BadZipFile, EOFError, ValueError):
        logger.info("a checkpoint is corrupt, so its run restarts from the first epoch")
    return {"history": [], "stopped": False}, {}


def _serialize_callback(callback: keras.callbacks.Callback, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    return {
        name: _serialize_value(value, arrays)
        for name, value in vars(callback).items()
        if _is_serializable(value) and name not in EXCLUDED_ATTRIBUTES
    }


def _is_serializable(value: Any) -> bool:
    if isinstance(value, list):
        return all(_is_serializable(item) for item in value)
    return isinstance(value, str | int | float | np.generic | np.ndarray)


def _serialize_value(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Return `value` in JSON types. Each array is added to `arrays` and replaced by a reference to it."""
    if isinstance(value, np.ndarray):
        name = str(len(arrays))
        arrays[name] = value
        return {"array": name}
    if isinstance(value, list):
        return [_serialize_value(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _deserialize_value(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, dict):
        return arrays[value["array"]]
    if isinstance(value, list):
        return [_deserialize_value(item, arrays) for item in value]
    return value
