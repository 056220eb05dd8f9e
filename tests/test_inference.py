"""Batched inference and Grad-CAM."""

import keras
import numpy as np
import pytest
from keras import layers
from tiny import build_classifier
from tqdm import tqdm

from pneumo_keras.training import inference
from pneumo_keras.training.grad_cam import create_grad_cam


def test_apply_in_batches_pads_last_batch_to_min_batch_size(monkeypatch):
    monkeypatch.setattr(inference, "get_min_batch_size", lambda: 2)
    batch_sizes = []

    def double_batch(batch):
        batch_sizes.append(len(batch))
        return 2 * batch

    outputs = inference.apply_in_batches(double_batch, np.arange(257), build_classifier())
    assert batch_sizes == [256, 2]
    assert outputs.tolist() == list(range(0, 514, 2))


def test_progress_bar_counts_each_item_once(monkeypatch):
    progress_bar = tqdm()
    monkeypatch.setattr(inference, "get_min_batch_size", lambda: 2)
    monkeypatch.setattr(inference, "create_progress_bar", lambda description, total: progress_bar)
    inference.apply_with_progress_bar(np.negative, np.arange(257), build_classifier(), "negating")
    assert progress_bar.n == 257


@pytest.mark.parametrize("is_nested", [False, True])
def test_grad_cam_localizes_evidence_with_saturated_sigmoid(is_nested):
    backbone_layers = [layers.AveragePooling2D(4), layers.GlobalAveragePooling2D()]
    if is_nested:
        backbone_layers = [keras.Sequential([keras.Input((16, 16, 1)), *backbone_layers])]
    classifier = layers.Dense(1, "sigmoid", kernel_initializer=keras.initializers.Constant(10))
    model = keras.Sequential([keras.Input((16, 16, 1)), *backbone_layers, classifier])
    images = np.zeros((1, 16, 16), "uint8")
    images[0, 4:8, 12:] = 200
    expected = np.zeros((1, 4, 4))
    expected[0, 1, 3] = 2000
    assert model(images[..., None]) == 1
    np.testing.assert_allclose(create_grad_cam(model)(images), expected, rtol=1e-5)
