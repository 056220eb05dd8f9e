"""`Recipe` and `Job` reject unsupported arguments and models with an error that names them."""

from dataclasses import replace

import keras
import pytest
from keras import layers
from keras.callbacks import BackupAndRestore, EarlyStopping, TensorBoard
from tiny import build_classifier, create_tiny_job

from pneumo_keras.messages import InputError
from pneumo_keras.training import fit, recipe


def build_logit_model():
    return keras.Sequential([keras.Input((16, 16, 1)), layers.Flatten(), layers.Dense(1)])


def build_model_without_input():
    return keras.Sequential([layers.Flatten(), layers.Dense(1, "sigmoid")])


def build_model_with_custom_train_step():
    class CustomModel(keras.Model):
        def train_step(self, data):
            return {}

    model = build_classifier()
    return CustomModel(model.inputs[0], model.outputs[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"class_weights": "balanced"}, "class_weights.*'balanced'"),
        ({"class_weights": [1, 5]}, r"class_weights.*\[1, 5\]"),
        ({"class_weights": {"normal": 2}}, "class_weights.*'normal'"),
        ({"class_weights": {0: -1}}, "class_weights.*-1"),
        ({"metrics": ["acuracy"]}, "metrics.*'acuracy'"),
        ({"metrics": "auc"}, "metrics must be a list"),
        ({"loss": "entropy"}, "loss.*'entropy'"),
        ({"optimizer": "adamm"}, "optimizer.*'adamm'"),
        ({"epochs": 0}, "epochs must be at least 1"),
        ({"epochs": 1.5}, "epochs.*1.5"),
        ({"callbacks": [EarlyStopping]}, "callbacks.*EarlyStopping"),
        ({"callbacks": [BackupAndRestore("backup")]}, "BackupAndRestore"),
    ],
)
def test_recipe_rejects_unsupported_argument(arguments, message):
    with pytest.raises(InputError, match=message):
        create_tiny_job(**arguments)


def test_tensorboard_callback_requires_extra(monkeypatch):
    monkeypatch.setattr(recipe, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"\[tensorboard\]"):
        create_tiny_job(callbacks=[TensorBoard()])


def test_job_rejects_unknown_role():
    with pytest.raises(InputError, match=r"role.*'baseline'"):
        replace(create_tiny_job(), role="baseline")


@pytest.mark.parametrize(
    ("build_model", "loss", "message"),
    [
        (lambda: build_classifier(shape=(16, 20, 3)), "mse", "square images"),
        (build_model_without_input, "mse", "keras.Input"),
        (build_model_with_custom_train_step, "mse", "overrides train_step"),
        (build_logit_model, keras.losses.BinaryCrossentropy(from_logits=True), "from_logits"),
        pytest.param(build_logit_model, "mse", "from 0 to 1", marks=pytest.mark.slow),
    ],
)
def test_fit_rejects_unsupported_model(build_model, loss, message):
    with pytest.raises(InputError, match=message):
        fit(create_tiny_job(build_model, loss=loss))
