"""Run the user's Keras callbacks as `Model.fit` would, and update the progress bar."""

import copy
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras

from pneumo_keras.messages import InputError
from pneumo_keras.storage.hashing import compute_hash
from pneumo_keras.training.recipe import Job

logger = logging.getLogger(__name__)

OUTPUT_PATH_ATTRIBUTES = {
    keras.callbacks.ModelCheckpoint: "filepath",
    keras.callbacks.CSVLogger: "filename",
    keras.callbacks.TensorBoard: "log_dir",
}
MONITORING_CALLBACKS = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.ModelCheckpoint,
)


def copy_callbacks(job: Job, completed_epochs: int) -> list[keras.callbacks.Callback]:
    """Return copies of the recipe's callbacks, with output paths that no other model, split or seed writes to."""
    callbacks = [_copy_callback(callback) for callback in job.recipe.callbacks]
    for callback in callbacks:
        for callback_class, attribute in OUTPUT_PATH_ATTRIBUTES.items():
            if isinstance(callback, callback_class):
                setattr(callback, attribute, _select_output_path(job, callback, getattr(callback, attribute)))
        if isinstance(callback, keras.callbacks.CSVLogger) and completed_epochs:
            _resume_csv_logger(callback, completed_epochs)
    return callbacks


def _copy_callback(callback: keras.callbacks.Callback) -> keras.callbacks.Callback:
    """Return a deep copy that shares only the attributes that cannot be copied, such as a `tf.data.Dataset`."""
    callback_copy = copy.copy(callback)
    for name, value in vars(callback).items():
        if name != "_model":
            with suppress(Exception):
                vars(callback_copy)[name] = copy.deepcopy(value, {id(callback): callback_copy})
    return callback_copy


def _select_output_path(job: Job, callback: keras.callbacks.Callback, requested_path: str) -> str:
    """Return `requested_path` for the first run that uses it. For any other, add its model, split and seed."""
    run_label = re.sub(r"[^\w.-]+", "-", f"{job.name}-{job.split.name}-seed{job.split.seed}")
    is_local = "://" not in requested_path
    if is_local and _claim_path(Path(requested_path).absolute(), run_label):
        return requested_path
    if isinstance(callback, keras.callbacks.TensorBoard):
        output_path = f"{requested_path}/{run_label}"
    else:  # insert the label before the file extension
        output_path = re.sub(r"(\.weights\.h5|\.\w+)?$", rf".{run_label}\g<0>", requested_path, count=1)
    logger.warning(
        f"{job}: {type(callback).__name__} writes to {output_path}, because another run uses {requested_path}"
    )
    return output_path


def _claim_path(path: Path, run_label: str) -> bool:
    """Make `run_label` the owner of `path` if it has none, and return whether `run_label` is the owner."""
    # The owner is stored in a file, so that all processes see it. `path` may be a template: "{epoch}/model.keras".
    directory = next(parent for parent in path.parents if "{" not in str(parent))
    directory.mkdir(parents=True, exist_ok=True)
    owner_path = directory / f".pneumo-{compute_hash(path.relative_to(directory).as_posix())}.owner"
    with suppress(FileExistsError), owner_path.open("x", encoding="utf-8") as file:
        file.write(run_label)
    return owner_path.read_text(encoding="utf-8") == run_label


def _resume_csv_logger(csv_logger: keras.callbacks.CSVLogger, completed_epochs: int) -> None:
    """Switch to append mode, and remove the row of an epoch that was logged but not checkpointed."""
    csv_logger.append = True
    path = Path(csv_logger.filename)
    with suppress(FileNotFoundError):
        lines = path.read_bytes().splitlines(keepends=True)
        if lines and lines[-1].startswith(f"{completed_epochs}{csv_logger.sep}".encode()):
            path.write_bytes(b"".join(lines[:-1]))


def warn_about_skipped_callbacks(job: Job) -> None:
    """Warn that the callbacks of a reused run were not called."""
    if job.recipe.callbacks:
        names = ", ".join(type(callback).__name__ for callback in job.recipe.callbacks)
        logger.warning(f"{job}: the stored run is reused, so its callbacks did not run ({names})")


class MonitorValidator(keras.callbacks.Callback):
    """Fail after the first epoch if one of `callbacks` monitors a value that is not logged. Keras only warns."""

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        super().__init__()
        self.callbacks = callbacks

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Raise `InputError` if a monitored value is missing from `logs`."""
        for callback in self.callbacks:
            uses_monitor = isinstance(callback, MONITORING_CALLBACKS) and getattr(callback, "save_best_only", True)
            if uses_monitor and callback.monitor not in logs:
                raise InputError(
                    f"{type(callback).__name__} has monitor={callback.monitor!r}, which is not logged. "
                    f"Add it to the recipe's metrics, or choose from {', '.join(logs)}."
                )


class ProgressBarUpdater(keras.callbacks.Callback):
    """Advance a `tqdm` bar after each step, with the current epoch and the last epoch's losses as its postfix."""

    def __init__(self, progress_bar: Any) -> None:
        super().__init__()
        self.progress_bar = progress_bar
        self.postfix: dict[str, str] = {}

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Show the epoch number."""
        self._update_postfix(epoch=f"{epoch + 1}/{self.params['epochs']}")

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Advance the bar by one step."""
        self.progress_bar.update()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Show the training and validation losses."""
        self._update_postfix(loss=f"{logs['loss']:.3f}", val_loss=f"{logs['val_loss']:.3f}")

    def _update_postfix(self, **values: str) -> None:
        self.postfix.update(values)
        self.progress_bar.set_postfix(self.postfix, refresh=False)  # a refresh would bypass the bar's rate limit
