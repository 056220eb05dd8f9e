"""Hardware detection, and training on several devices."""

import os
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tiny import TWO_DEVICES, build_classifier, compile_job, create_stateful_job, create_tiny_job

from pneumo_keras import export, processor
from pneumo_keras.bundles import builder
from pneumo_keras.training import Hardware, create_strategy, detect_hardware, fit
from pneumo_keras.training.backend import convert_to_backend_dataset
from pneumo_keras.training.distribution import warn_if_onednn_disabled
from pneumo_keras.training.inference import predict_rows
from pneumo_keras.training.input_pipeline import BatchDataset


def test_detect_hardware_selects_all_gpus(monkeypatch):
    gpus = [tf.config.LogicalDevice(f"/device:GPU:{index}", "GPU") for index in range(2)]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda device_type: gpus)
    assert detect_hardware() == Hardware(devices=("/device:GPU:0", "/device:GPU:1"))


@pytest.mark.parametrize(("has_bfloat16", "expected_precision"), [(True, "bfloat16"), (False, "float32")])
def test_detect_hardware_selects_optimized_cpu_path_without_gpu(monkeypatch, has_bfloat16, expected_precision):
    monkeypatch.setitem(processor.cpu_features, "AVX512BF16", has_bfloat16)
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda device_type: [])
    assert detect_hardware() == Hardware(is_cpu_optimized=True, precision=expected_precision)


def test_create_strategy_mirrors_all_devices_and_is_cached():
    assert create_strategy().num_replicas_in_sync == 2
    assert create_strategy() is create_strategy()


@pytest.mark.slow
@pytest.mark.parametrize("last_batch_size", [1, 7])
def test_mirrored_training_matches_single_device(last_batch_size):
    # Batch normalization and dropout act per replica, so only a model without them can agree up to rounding.
    job = create_tiny_job(
        lambda: build_classifier(layers.Conv2D(4, 3, activation="tanh")),
        optimizer=keras.optimizers.SGD(0.05, momentum=0.9),
        epochs=3,
        class_weights=True,
    )
    train_rows = job.split.train[::2][: 64 + last_batch_size]
    split = replace(job.split, train=train_rows, validation=job.split.validation[-17:])
    single_run = fit(replace(job, split=split, hardware=Hardware()))
    mirrored_run = fit(replace(job, split=split, hardware=TWO_DEVICES))
    initial_model, _ = job.build()

    assert compile_job(mirrored_run.job).distribute_strategy.num_replicas_in_sync == 2
    assert mirrored_run.metadata["replicas"] == 2
    weights_by_model = [model.get_weights() for model in (single_run.model, mirrored_run.model, initial_model)]
    for single, mirrored, initial in zip(*weights_by_model, strict=True):
        np.testing.assert_allclose(single, mirrored, atol=1e-5)
        assert np.abs(single - initial).max() > 1e-3
    np.testing.assert_allclose(single_run.history.val_loss, mirrored_run.history.val_loss, atol=1e-5)


@pytest.mark.slow
def test_mirrored_training_supports_stateful_layers_and_callbacks():
    history = fit(replace(create_stateful_job(), hardware=TWO_DEVICES)).history
    assert len(history) == 6
    assert history.loss.iloc[-1] < history.loss.iloc[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build_model", "build_augmentation"),
    [(lambda: build_classifier(layers.Dropout(0.5)), None), (build_classifier, lambda: layers.RandomZoom(0.5))],
    ids=["dropout", "augmentation"],
)
def test_replicas_use_different_seeds(build_model, build_augmentation):
    training_model = compile_job(
        replace(create_tiny_job(build_model, augmentation=build_augmentation), hardware=TWO_DEVICES)
    )
    strategy = training_model.distribute_strategy
    images = np.random.RandomState(0).randint(0, 256, (4, 16, 16), "uint8")

    def call_on_replicas(training):
        step = tf.function(lambda: strategy.run(lambda: training_model(tf.constant(images), training=training)))
        return [output.numpy() for output in strategy.experimental_local_results(step())]

    assert np.array_equal(*call_on_replicas(training=False))
    assert not np.allclose(*call_on_replicas(training=True))


@pytest.mark.slow
def test_run_records_mixed_precision_policy():
    job = create_tiny_job(lambda: build_classifier(layers.Conv2D(2, 3, dtype="mixed_float16")))
    assert fit(replace(job, hardware=Hardware())).describe()["precision"] == "mixed_float16"


@pytest.mark.slow
def test_export_verifies_model_with_tf32_disabled(monkeypatch, tmp_path):
    tf32_states = []

    def record_tf32_state(*args):
        tf32_states.append(tf.config.experimental.tensor_float_32_execution_enabled())
        return predict_rows(*args)

    monkeypatch.setattr(builder, "predict_rows", record_tf32_state)
    export(fit(create_tiny_job(seed=5)), tmp_path / "bundle")
    assert tf32_states == [False]
    assert tf.config.experimental.tensor_float_32_execution_enabled()


def test_batch_dataset_pads_to_min_batch_size_with_zero_weight(monkeypatch):
    monkeypatch.setattr("pneumo_keras.training.input_pipeline.get_min_batch_size", lambda: 2)
    rows = np.arange(9)
    inputs, _, sample_weights = BatchDataset(([rows], rows, np.ones(9)), rows, batch_size=8)[1]
    assert inputs.tolist() == [8, 8]
    assert sample_weights.tolist() == [[2, 1], [0, 0]]


def test_convert_to_backend_dataset_preserves_batches():
    rows = np.arange(20)
    batches = BatchDataset(([rows.astype("uint8")], rows, rows / 2), rows, batch_size=8, epochs=range(2), seed=0)
    converted_batches = list(convert_to_backend_dataset(batches).as_numpy_iterator())
    np.testing.assert_equal(converted_batches, [batches[index] for index in range(6)])


@pytest.mark.parametrize(
    ("has_avx512", "environment", "expects_warning"),
    [(False, {}, True), (False, {"TF_ENABLE_ONEDNN_OPTS": "0"}, False), (True, {}, False)],
)
def test_warns_if_import_order_disabled_onednn(monkeypatch, capsys, has_avx512, environment, expects_warning):
    monkeypatch.setitem(processor.cpu_features, "AVX2", True)
    monkeypatch.setitem(processor.cpu_features, "AVX512F", has_avx512)
    monkeypatch.setattr(os, "environ", environment)
    warn_if_onednn_disabled.__wrapped__()
    assert ("Import pneumo_keras before" in capsys.readouterr().err) == expects_warning
