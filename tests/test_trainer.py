"""`fit` matches `Model.fit`, resumes interrupted runs, reuses finished ones and reports progress."""

import io
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from tiny import build_classifier, create_stateful_job, create_tiny_job
from tqdm import tqdm

from pneumo_keras.messages import InputError
from pneumo_keras.paths import PROJECT_DIRECTORY
from pneumo_keras.training import fit, runs, trainer
from pneumo_keras.training.checkpoint import Checkpoint
from pneumo_keras.training.inference import convert_to_model_input
from pneumo_keras.training.input_pipeline import BatchDataset, resolve_class_weights

KILL_AFTER_EPOCH_2_SCRIPT = """
import os, signal, tiny
from pneumo_keras.training import fit
from pneumo_keras.training.callbacks import ProgressBarUpdater

def kill_process(self, epoch, logs):
    if epoch == 2:
        os.kill(os.getpid(), signal.SIGKILL)

ProgressBarUpdater.on_epoch_begin = kill_process
fit(tiny.create_stateful_job())
"""


def raise_interrupt(*_):
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def uninterrupted_run():
    run = fit(create_stateful_job())
    assert run.history.learning_rate.tolist() == pytest.approx([0.01, 0.01, 0.01, 0.005, 0.005, 0.0025])
    return run


@pytest.fixture
def progress_bars(monkeypatch):
    """Collect the progress bars that training and prediction create."""
    bars = []

    def create_progress_bar(description, total, unit="image", initial=0):
        bars.append(tqdm(desc=description, total=total, unit=unit, initial=initial, file=io.StringIO()))
        return bars[-1]

    monkeypatch.setattr(trainer, "create_progress_bar", create_progress_bar)
    monkeypatch.setattr(runs, "create_progress_bar", create_progress_bar)
    return bars


def assert_runs_equal(actual, expected):
    assert actual.directory != expected.directory
    pd.testing.assert_frame_equal(
        actual.history.drop(columns="seconds"), expected.history.drop(columns="seconds"), rtol=1e-6
    )
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions, rtol=1e-6)


@pytest.mark.slow
def test_run_resumed_after_sigkill_equals_uninterrupted_run(uninterrupted_run, cold_cache, capsys):
    process = subprocess.run([sys.executable, "-c", KILL_AFTER_EPOCH_2_SCRIPT], cwd=Path(__file__).parent, check=False)
    assert process.returncode == -signal.SIGKILL
    assert trainer.get_job_status(create_stateful_job()) == "resumes after epoch 2"
    assert_runs_equal(fit(create_stateful_job()), uninterrupted_run)
    assert "resuming after epoch 2" in capsys.readouterr().err


@pytest.mark.slow
def test_run_resumed_after_early_stopping_trains_no_more_epochs(uninterrupted_run, cold_cache, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "save_run", raise_interrupt)
        fit(create_stateful_job())
    assert_runs_equal(fit(create_stateful_job()), uninterrupted_run)


@pytest.mark.slow
def test_corrupt_model_and_checkpoint_cause_retraining(cold_cache):
    job = create_tiny_job(build_classifier)
    run = fit(job)
    expected = run.predictions
    os.truncate(run.directory / "model.keras", 100)
    (run.directory / "checkpoint.npz").write_bytes(b"PK\x03\x04 truncated")
    assert trainer.get_job_status(job) == "to train"
    pd.testing.assert_frame_equal(fit(job).predictions, expected)


@pytest.mark.slow
def test_finished_run_is_reused_with_different_threshold(uninterrupted_run):
    job = create_stateful_job()
    assert trainer.get_job_status(job) == "cached"
    run = fit(replace(job, recipe=replace(job.recipe, threshold=0.3)))
    assert run.is_reused
    assert run.predictions.prediction.tolist() == (uninterrupted_run.predictions.probability >= 0.3).tolist()


@pytest.mark.slow
def test_saved_model_has_built_in_layers_and_best_weights(uninterrupted_run, demo):
    model = keras.saving.load_model(uninterrupted_run.directory / "model.keras")
    assert all(type(layer).__module__.startswith("keras.") for layer in model.layers)
    assert model.layers[3].momentum == 0.99

    validation = uninterrupted_run.predictions.query("subset == 'validation'")
    images = convert_to_model_input(model, demo.pixels(16)[uninterrupted_run.split.validation])
    probabilities = model(images)[:, 0]
    np.testing.assert_allclose(probabilities, validation.probability, atol=1e-5)
    loss = keras.losses.binary_crossentropy(validation.label.to_numpy(), probabilities)
    restored_epoch_index = np.abs(uninterrupted_run.history.val_loss - float(loss)).argmin()
    assert restored_epoch_index == 0


def test_fit_with_balanced_class_weights_matches_keras(demo):
    job = create_tiny_job(
        build_classifier, optimizer=keras.optimizers.SGD(0.01), epochs=3, batch_size=999, class_weights=True
    )
    model = job.build_network()
    images = convert_to_model_input(model, demo.pixels(16)[job.split.train])
    labels = demo.manifest.label.to_numpy()[job.split.train]
    class_weights = {label: len(labels) / 2 / (labels == label).sum() for label in (0, 1)}
    model.compile(keras.optimizers.SGD(0.01), "binary_crossentropy")
    model.fit(images, labels, batch_size=999, epochs=3, verbose=0, class_weight=class_weights)

    for actual, expected in zip(fit(job).model.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("class_weights", "expected"), [(True, [1.945, 0.673]), (False, [1, 1]), (None, [1, 1]), ({1: 5}, [1, 5])]
)
def test_resolve_class_weights(class_weights, expected):
    labels = np.repeat([0, 1], [1341, 3875])
    assert resolve_class_weights(class_weights, labels) == pytest.approx(expected, abs=5e-4)


def test_each_epoch_is_a_different_permutation_of_rows():
    values = np.arange(50)
    batches = BatchDataset(([values], values, values), values[5:], batch_size=8, epochs=range(2), seed=0)
    inputs = np.concatenate([batches[index][0] for index in range(len(batches))])
    first_epoch, second_epoch = inputs.reshape(2, -1).tolist()
    assert sorted(first_epoch) == list(range(5, 50))
    assert sorted(second_epoch) == list(range(5, 50))
    assert first_epoch != second_epoch


def test_divergence_raises_input_error():
    with pytest.raises(InputError, match="diverged"):
        fit(create_tiny_job(lambda: build_classifier(layers.Rescaling(float("nan")))))


@pytest.mark.slow
def test_short_run_replaces_initial_batch_norm_statistics(demo):
    batch_norm = fit(create_tiny_job(lambda: build_classifier(layers.BatchNormalization()))).model.layers[2]
    _, _, moving_mean, moving_variance = batch_norm.get_weights()
    pixels = demo.pixels(16) / 255  # at Keras's momentum, six steps would leave a mean of 0.02 and a variance of 0.94
    assert moving_mean[0] == pytest.approx(pixels.mean(), abs=0.03)
    assert moving_variance[0] == pytest.approx(pixels.var(), abs=0.03)


def test_progress_bar_closes_on_interrupt_and_resumes_at_completed_step(progress_bars, monkeypatch):
    job = create_tiny_job(build_classifier, seed=11, epochs=3)
    steps_per_epoch = job.step_count // 3
    save_epoch = Checkpoint.on_epoch_end

    def save_epoch_and_interrupt(*arguments):
        save_epoch(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "on_epoch_end", save_epoch_and_interrupt)
        fit(job)
    last_epoch = fit(job).history.iloc[-1]

    interrupted_bar, resumed_bar = progress_bars
    assert (interrupted_bar.initial, interrupted_bar.n) == (0, steps_per_epoch)
    assert (resumed_bar.initial, resumed_bar.n, resumed_bar.total) == (steps_per_epoch, job.step_count, job.step_count)
    assert resumed_bar.postfix == f"epoch=3/3, loss={last_epoch.loss:.3f}, val_loss={last_epoch.val_loss:.3f}"
    assert all(bar.disable for bar in progress_bars)  # `close` sets it


def test_prediction_progress_bar_counts_images(progress_bars, demo):
    fit(create_tiny_job(build_classifier, seed=12)).predict(demo)
    assert (progress_bars[-1].n, progress_bars[-1].total) == (len(demo), len(demo))


def test_manual_example_learns_synthetic_dataset(capsys):
    manual = (PROJECT_DIRECTORY / "docs/training.md").read_text()
    first_example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    exec(first_example, {})
    auc = float(capsys.readouterr().out)
    assert auc > 0.6
