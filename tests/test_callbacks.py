"""Keras's arguments and callbacks keep their meaning on every training path."""

from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from keras.callbacks import CSVLogger, EarlyStopping, LambdaCallback, ModelCheckpoint, TensorBoard
from sklearn.metrics import precision_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import TWO_DEVICES, build_classifier, create_conv_block, create_frozen_job, create_tiny_job

from pneumo_keras.messages import InputError
from pneumo_keras.training import Hardware, fit
from pneumo_keras.training.checkpoint import Checkpoint
from pneumo_keras.training.inference import convert_to_model_input

IMAGES = np.random.RandomState(0).uniform(0, 255, (4, 16, 16, 3)).astype("float32")
TRAINING_PATHS = {
    "optimized CPU": lambda **options: replace(create_tiny_job(**options), hardware=Hardware(is_cpu_optimized=True)),
    "feature cache": create_frozen_job,
    "MirroredStrategy": lambda **options: replace(create_tiny_job(**options), hardware=TWO_DEVICES),
}
parametrize_training_paths = pytest.mark.parametrize(
    "create_job",
    [
        pytest.param(create_job, id=name, marks=[] if name == "feature cache" else pytest.mark.slow)
        for name, create_job in TRAINING_PATHS.items()
    ],
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit_until_interrupted(job, monkeypatch, completed_epochs):
    """Call `fit`, and raise `KeyboardInterrupt` in it once `completed_epochs` epochs are checkpointed."""
    begin_epoch = Checkpoint.on_epoch_begin

    def begin_epoch_or_interrupt(self, epoch, logs=None):
        if epoch == completed_epochs:
            raise KeyboardInterrupt
        begin_epoch(self, epoch, logs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "on_epoch_begin", begin_epoch_or_interrupt)
        fit(job)


@parametrize_training_paths
def test_metrics_and_callbacks_use_user_model(create_job):
    job = create_job(
        epochs=10,
        class_weights={0: 3, 1: 1},
        metrics=[keras.metrics.AUC(), "precision", keras.metrics.TruePositives(0.0, name="true_positives")],
        callbacks=[
            ModelCheckpoint("last.keras"),
            ModelCheckpoint("last.weights.h5", save_weights_only=True),
            ModelCheckpoint("best.keras", monitor="val_auc", save_best_only=True),
            CSVLogger("log.csv"),
            EarlyStopping("val_auc", min_delta=2, patience=2),  # no epoch after the first counts as an improvement
            TensorBoard("logs", histogram_freq=1),
        ],
    )
    # An odd number of validation images, so that two devices need a padding row.
    run = fit(replace(job, split=replace(job.split, validation=job.split.validation[-17:])))
    steps_per_epoch = job.step_count // job.recipe.epochs
    assert len(run.history) == 3

    saved_model = keras.saving.load_model("last.keras")
    assert [type(layer) for layer in saved_model.layers] == [type(layer) for layer in run.model.layers]
    np.testing.assert_allclose(saved_model(IMAGES), run.model(IMAGES), atol=1e-6)
    assert saved_model.optimizer.iterations.numpy() == 3 * steps_per_epoch
    rebuilt_model = job.build_model()
    rebuilt_model.load_weights("last.weights.h5")
    np.testing.assert_allclose(rebuilt_model(IMAGES), run.model(IMAGES), atol=1e-6)
    best_epoch = keras.saving.load_model("best.keras").optimizer.iterations.numpy() // steps_per_epoch
    assert best_epoch == run.history.val_auc.argmax() + 1

    validation = run.predictions.query("subset == 'validation'")
    expected_precision = precision_score(validation.label, validation.prediction, zero_division=0)
    if job.hardware.precision == "float32":  # bfloat16 may move a probability across the threshold
        assert run.history.val_precision.iloc[-1] == pytest.approx(expected_precision)
    assert run.history.val_true_positives.iloc[-1] == validation.label.sum()
    np.testing.assert_allclose(pd.read_csv("log.csv").val_auc, run.history.val_auc, rtol=1e-6)
    assert len(EventAccumulator("logs/validation").Reload().Tensors("epoch_auc")) == 3


@pytest.mark.parametrize("hardware", [Hardware(), TWO_DEVICES], ids=["one device", "two devices"])
@pytest.mark.slow
def test_class_weight_mapping_matches_keras(demo, hardware):
    job = create_tiny_job(
        build_classifier, optimizer=keras.optimizers.SGD(0.01), epochs=2, batch_size=999, class_weights={1: 5}
    )
    model = job.build_network()
    model.compile(keras.optimizers.SGD(0.01), "binary_crossentropy", metrics=["accuracy"])
    images = convert_to_model_input(model, demo.pixels(16)[job.split.train])
    labels = demo.manifest.label.to_numpy()[job.split.train]
    expected = model.fit(images, labels, batch_size=999, epochs=2, verbose=0, class_weight={1: 5}).history

    run = fit(replace(job, hardware=hardware))
    np.testing.assert_allclose(run.model.get_weights()[0], model.get_weights()[0], atol=1e-6)
    np.testing.assert_allclose(run.history.accuracy, expected["accuracy"], atol=1e-6)  # metrics are unweighted


@pytest.mark.filterwarnings("ignore:Early stopping conditioned")
def test_unlogged_monitor_raises_input_error():
    with pytest.raises(InputError, match=r"monitor='val_auc'.*val_accuracy"):
        fit(create_tiny_job(build_classifier, callbacks=[EarlyStopping("val_auc", mode="max")]))


@pytest.mark.slow
def test_metric_without_config_keeps_its_arguments():
    class ScaledMean(keras.metrics.Mean):
        def __init__(self, scale=1, name="scaled", dtype=None):
            super().__init__(name, dtype)
            self.scale = scale

        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(self.scale * keras.ops.ones_like(y_pred), sample_weight)

    job = create_tiny_job(build_classifier, metrics=[ScaledMean(7), keras.metrics.Recall([0.0, 1.0])])
    assert fit(job).history.val_scaled[0] == pytest.approx(7)
    assert fit(job).history.val_recall[0] == [1, 0]
    assert fit(job).is_reused
    with pytest.raises(InputError, match=r"'scaled' needs a complete get_config"):
        fit(replace(job, hardware=TWO_DEVICES))


@pytest.mark.slow
def test_metrics_are_unweighted_and_keep_keras_names():
    class PositiveCount(keras.metrics.Sum):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true if sample_weight is None else y_true * sample_weight)

    job = create_tiny_job(
        build_classifier, metrics=[PositiveCount(name="count"), keras.metrics.AUC(), keras.metrics.AUC(curve="PR")]
    )
    history = fit(job).history
    assert history["count"][0] == job.dataset.manifest.label[job.split.train].sum()
    assert {"auc", "auc_1"} <= set(history)


@pytest.mark.slow
def test_optimizer_copy_keeps_custom_schedule_and_weight_decay_exclusions():
    class ConstantSchedule(keras.optimizers.schedules.LearningRateSchedule):
        def __init__(self, rate):
            self.rate = rate

        def __call__(self, step):
            return self.rate

    def train_and_measure_kernel(excluded_names):
        optimizer = keras.optimizers.AdamW(ConstantSchedule(1e-3), weight_decay=100.0)
        optimizer.exclude_from_weight_decay(var_names=excluded_names)
        kernel = fit(create_tiny_job(build_classifier, optimizer=optimizer)).model.get_weights()[0]
        return np.abs(kernel).mean()

    assert train_and_measure_kernel([]) < 0.6 * train_and_measure_kernel(["kernel", "bias"])


@pytest.mark.slow
def test_ema_weights_match_built_in_layers_in_branched_model():
    def build_model():
        inputs = keras.Input((16, 16, 3))
        branches = []
        for filter_count in (2, 4):
            x = inputs
            for layer in create_conv_block(filter_count, dropout=0):
                x = layer(x)
            branches.append(layers.GlobalAveragePooling2D()(x))
        return keras.Model(inputs, layers.Dense(1, activation="sigmoid")(layers.Concatenate()(branches)))

    job = create_tiny_job(build_model, optimizer=keras.optimizers.SGD(1e-2, use_ema=True))
    optimized = fit(replace(job, hardware=Hardware(is_cpu_optimized=True)))
    built_in = fit(replace(job, hardware=Hardware(is_cpu_optimized=False)))
    np.testing.assert_allclose(optimized.predictions.probability, built_in.predictions.probability, atol=1e-3)


@pytest.mark.slow
def test_callback_can_evaluate_on_tf_dataset(demo):
    class EvaluationCallback(keras.callbacks.Callback):
        def __init__(self, batches):
            super().__init__()
            self.batches = batches

        def on_epoch_end(self, epoch, logs=None):
            logs["callback_loss"] = self.model.evaluate(self.batches, verbose=0)[0]

    rows = create_tiny_job().split.validation
    history = fit(
        create_tiny_job(build_classifier, callbacks=[EvaluationCallback(demo.to_tf_dataset(rows, 16))])
    ).history
    assert history.callback_loss[0] == pytest.approx(history.val_loss[0], rel=1e-4)


@pytest.mark.slow
def test_callback_output_file_does_not_prevent_reuse():
    def append_epoch(epoch, logs):
        with open("epochs.txt", "a") as file:  # noqa: PTH123
            file.write(f"{epoch}\n")

    job = create_tiny_job(build_classifier, callbacks=[LambdaCallback(on_epoch_end=append_epoch)])
    assert not fit(job).is_reused
    assert fit(job).is_reused


def test_output_paths_differ_by_seed_and_reuse_warns_about_skipped_callbacks(capsys):
    file_callbacks = [CSVLogger("out/log.csv"), ModelCheckpoint("out/{epoch}.weights.h5", save_weights_only=True)]
    runs = [fit(create_tiny_job(build_classifier, seed, callbacks=file_callbacks)) for seed in (3, 4)]
    names = sorted(path.name for path in Path("out").glob("[!.]*"))
    assert names == ["1.tiny-official-seed4.weights.h5", "1.weights.h5", "log.csv", "log.tiny-official-seed4.csv"]
    assert [pd.read_csv(f"out/{name}").loss[0] for name in names[2:]] == [run.history.loss[0] for run in runs]
    assert "did not run" not in capsys.readouterr().err

    fit(runs[0].job)
    assert "callbacks did not run (CSVLogger, ModelCheckpoint)" in capsys.readouterr().err


@pytest.mark.slow
def test_csv_logger_has_every_epoch_once_after_resuming(monkeypatch):
    job = create_tiny_job(build_classifier, epochs=4, callbacks=[CSVLogger("log.csv")])
    fit_until_interrupted(job, monkeypatch, completed_epochs=2)
    with Path("log.csv").open("a") as file:
        file.write("2,0.5")  # logged, but killed before the checkpoint
    history = fit(job).history
    np.testing.assert_allclose(pd.read_csv("log.csv").set_index("epoch").loss[[0, 1, 2, 3]], history.loss)


@pytest.mark.slow
def test_callback_receives_user_layers_and_optimizer():
    class InspectionCallback(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["filters"] = self.model.layers[2].filters
            self.model.optimizer.learning_rate = 0.5

    history = fit(create_tiny_job(epochs=2, callbacks=[InspectionCallback(), LambdaCallback()])).history
    assert history.filters.tolist() == [4, 4]
    assert history.learning_rate.tolist() == pytest.approx([0.01, 0.5])


@pytest.mark.parametrize("is_interrupted", [True, False])
@pytest.mark.slow
def test_shared_layers_are_unchanged_after_fit(monkeypatch, cold_cache, capsys, is_interrupted):
    model = build_classifier(*create_conv_block())
    rotation = layers.RandomRotation(0.1)
    job = create_tiny_job(lambda: model, epochs=2, augmentation=lambda: rotation)
    initial_weights = model.get_weights()
    initial_backend = rotation.backend
    if is_interrupted:
        fit_until_interrupted(job, monkeypatch, completed_epochs=1)
    else:
        assert not np.array_equal(fit(job).model.get_weights()[0], initial_weights[0])

    np.testing.assert_equal(model.get_weights(), initial_weights)
    assert model.layers[3].momentum == 0.99
    assert not model.compiled
    assert rotation.backend is initial_backend
    fit(job)
    assert ("resuming after epoch 1" if is_interrupted else "reusing") in capsys.readouterr().err
