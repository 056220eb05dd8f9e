"""`fit`: Keras's `Model.fit` with caching, resuming and CPU optimizations."""

import logging
from pathlib import Path

import keras
import numpy as np

from pneumo_keras.messages import InputError
from pneumo_keras.native_logs import attach_native_log
from pneumo_keras.progress import create_progress_bar
from pneumo_keras.storage.atomic_write import acquire_lock
from pneumo_keras.storage.cache import resolve_cache_path
from pneumo_keras.training.backbones.features import FeatureCache, enumerate_view_samples
from pneumo_keras.training.backend import convert_to_backend_dataset
from pneumo_keras.training.cache_key import compute_cache_key
from pneumo_keras.training.callbacks import (
    MonitorValidator,
    ProgressBarUpdater,
    copy_callbacks,
    warn_about_skipped_callbacks,
)
from pneumo_keras.training.checkpoint import Checkpoint
from pneumo_keras.training.inference import predict_rows
from pneumo_keras.training.input_pipeline import BatchDataset, resolve_class_weights
from pneumo_keras.training.model_graph import ModelParts, flatten_layers, split_frozen_backbone
from pneumo_keras.training.recipe import Job
from pneumo_keras.training.run_store import is_finished
from pneumo_keras.training.runs import JobRun, save_run
from pneumo_keras.training.training_model import (
    TrainingModel,
    compile_training_model,
    override_batch_norm_momentum,
    preserve_attributes,
    preserve_variables,
)

logger = logging.getLogger(__name__)

CHECKPOINT_FILE_NAME = "checkpoint.npz"


def fit(job: Job) -> JobRun:
    """Train `job`, resume it if it was interrupted, or reuse the stored run if it has finished before.

    Args:
        job: The model, recipe, dataset and split.

    Returns:
        The finished run. The trained weights are in its `model`, and the layers of `job` are left unchanged.

    Raises:
        InputError: If the model or recipe is not supported, or if training diverges.
    """
    directory = _resolve_run_directory(job)
    is_reused = is_finished(directory)
    if not is_reused:
        with acquire_lock(directory), attach_native_log():
            is_reused = is_finished(directory)  # another process may have trained it while holding the lock
            if not is_reused:
                directory.mkdir(exist_ok=True)
                _train_job(job, directory)
    if is_reused:
        logger.info(f"{job}: reusing the finished run")
        warn_about_skipped_callbacks(job)
    run = JobRun(job, directory, is_reused)
    run.update_metadata()
    return run


def find_finished_run(job: Job) -> JobRun | None:
    """Look up the run of `job` in the cache, without training.

    Args:
        job: The model, recipe, dataset and split.

    Returns:
        The stored run, or None if `job` has not finished.

    Raises:
        InputError: If the model is not supported, or if the dataset's images are not available.
    """
    directory = _resolve_run_directory(job)
    return JobRun(job, directory, is_reused=True) if is_finished(directory) else None


def get_job_status(job: Job) -> str:
    """Return "cached", "resumes after epoch N" or "to train"."""
    directory = _resolve_run_directory(job)
    if is_finished(directory):
        return "cached"
    completed_epochs = len(Checkpoint(directory / CHECKPOINT_FILE_NAME).history)
    return f"resumes after epoch {completed_epochs}" if completed_epochs else "to train"


def _resolve_run_directory(job: Job) -> Path:
    model, augmentation = job.build()
    job.dataset.require_images()
    if any(getattr(layer, "is_uninitialized", False) for layer in flatten_layers(model)):
        raise InputError(f"The backbone of {job.name} was built without weights. Run the model's cell again.")
    return resolve_cache_path(f"runs/{compute_cache_key(job, model, augmentation)}", is_finished)


def _train_job(job: Job, directory: Path) -> None:
    """Train `job` from its checkpoint in `directory`, if any, and save the finished run there."""
    with job.hardware.scope():
        model, augmentation = job.build()
        if augmentation is not None:
            augmentation(keras.Input((*model.input_shape[1:3], 1)))
        # Features can be cached only if the backbone receives the same images in every epoch.
        parts = split_frozen_backbone(model) if augmentation is None else None
    _validate_model(job, model, parts)

    if parts:
        backbone, network = parts
        inputs = FeatureCache(backbone, job.dataset, enumerate_view_samples([None, *job.recipe.views])).load()
    else:
        network = model
        inputs = [job.dataset.pixels(model.input_shape[1])]
    keras.utils.set_random_seed(job.split.seed)  # computing features consumes random numbers, and loading them does not

    checkpoint_path = directory / CHECKPOINT_FILE_NAME
    augmentation_variables = [] if augmentation is None else augmentation.variables
    with preserve_variables([*network.variables, *augmentation_variables]):
        with preserve_attributes(model, augmentation):
            with job.hardware.scope():
                training_model = compile_training_model(job, model, augmentation, parts)
            history = _run_epochs(job, training_model, inputs, checkpoint_path)
        if not all(np.isfinite(weight).all() for weight in network.get_weights()):
            raise InputError(f"{job}: training diverged. Try a lower learning rate.")
        save_run(directory, job, model, history, _predict_held_out_subsets(job, network, inputs[0]))
    checkpoint_path.unlink()


def _validate_model(job: Job, model: keras.Model, parts: ModelParts | None) -> None:
    if job.recipe.views and not parts:
        raise InputError(f"{job.name} has no frozen backbone, so its recipe needs augmentation instead of views.")
    try:
        model.get_config()
    except NotImplementedError as error:
        raise InputError(f"{job.name} could not be saved after training: {error}") from error


def _predict_held_out_subsets(job: Job, network: keras.Model, inputs: np.ndarray) -> dict[str, np.ndarray]:
    """Return the probabilities of the validation and test images, by subset."""
    probabilities = {}
    for subset in ("validation", "test"):
        outputs = predict_rows(network, inputs, job.split.subsets[subset])
        if not np.all((outputs >= 0) & (outputs <= 1)):
            raise InputError(f"{job.name} must output a probability from 0 to 1. End it with a sigmoid.")
        probabilities[subset] = outputs
    return probabilities


def _create_batch_datasets(job: Job, inputs: list[np.ndarray], epochs: range) -> tuple[BatchDataset, BatchDataset]:
    """Return the training and validation batches. `inputs` has the original images first, and then each view."""
    original, *views = inputs
    labels = job.dataset.manifest.label.to_numpy()
    class_weights = resolve_class_weights(job.recipe.class_weights, labels[job.split.train])
    train_arrays = (views or [original], labels, class_weights[labels])
    validation_arrays = ([original], labels, np.ones(len(labels)))
    batch_size = job.recipe.batch_size
    return (
        BatchDataset(train_arrays, job.split.train, batch_size, job.hardware.replica_count, epochs, job.split.seed),
        BatchDataset(validation_arrays, job.split.validation, batch_size, job.hardware.replica_count),
    )


def _run_epochs(
    job: Job, training_model: TrainingModel, inputs: list[np.ndarray], checkpoint_path: Path
) -> list[dict[str, float]]:
    """Call `Model.fit` for the remaining epochs, and return the logs of all epochs."""
    checkpoint = Checkpoint(checkpoint_path)
    completed_epochs = len(checkpoint.history)
    last_epoch = completed_epochs if checkpoint.is_stopped else job.recipe.epochs
    callbacks = copy_callbacks(job, completed_epochs)
    checkpoint.track_state(training_model, callbacks)

    # Keras reads a batch even when no epoch is left and only the best weights remain to be restored.
    epochs = range(completed_epochs, max(last_epoch, completed_epochs + 1))
    train_batches, validation_batches = _create_batch_datasets(job, inputs, epochs)
    steps_per_epoch = train_batches.steps_per_epoch
    override_batch_norm_momentum(training_model, steps_per_epoch, job.recipe.epochs)

    status = f"resuming after epoch {completed_epochs}" if completed_epochs else "training"
    logger.info(f"{job}: {status}")
    completed_steps = completed_epochs * steps_per_epoch
    with create_progress_bar(str(job), job.step_count, "step", initial=completed_steps) as progress_bar:
        callback_list = keras.callbacks.CallbackList(
            [*callbacks, MonitorValidator(callbacks), checkpoint, ProgressBarUpdater(progress_bar)],
            add_history=True,
            model=training_model.user_model,
            verbose=1,  # for a ProgbarLogger among the callbacks
            epochs=job.recipe.epochs,
            steps=steps_per_epoch,
        )
        training_model.fit(
            convert_to_backend_dataset(train_batches),
            validation_data=convert_to_backend_dataset(validation_batches),
            initial_epoch=completed_epochs,
            epochs=last_epoch,
            steps_per_epoch=steps_per_epoch,
            shuffle=False,
            callbacks=callback_list,
        )
    return checkpoint.history
