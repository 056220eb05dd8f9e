"""Loading pretrained backbones."""

import json

import keras
import numpy as np
import pytest
from tiny import build_classifier, create_tiny_job

from pneumo_keras.messages import InputError
from pneumo_keras.studies.discovery import find_study
from pneumo_keras.training import fit, load_backbone
from pneumo_keras.training.backbones import weights


@pytest.mark.slow
@pytest.mark.parametrize("name", ["densenet121", "densenet201", "efficientnet_b4", "resnet18"])
def test_pretrained_backbone_matches_reference_features(real_data, name):
    if download_error := weights.get_download_error(name):
        pytest.skip(download_error)
    repository, revision = weights.CHECKPOINTS[name]
    expected = np.array(json.loads((real_data / "backbone-features.json").read_bytes())[repository])
    row, column, channel = np.indices((224, 224, 3))
    image = (np.sin(row / (7 + channel)) * np.cos(column / (11 - channel)) + (row - column) / 448).astype("float32")
    backbone = load_backbone(name, 224)
    np.testing.assert_allclose(np.mean(backbone(image[None]), axis=(0, 1, 2)), expected, rtol=0, atol=1e-4)
    assert backbone.weights_source == f"{repository}@{revision}"
    assert not backbone.trainable_weights


def test_failed_download_raises_with_repository_and_cause(no_hub):
    expected_message = r"timm/resnet18\.a1_in1k could not be downloaded.*ConnectionError: offline"
    with pytest.raises(weights.WeightsUnavailableError, match=expected_message):
        load_backbone("resnet18", 32)


def test_load_backbone_preserves_global_random_state():
    # A notebook builds its backbone only for the first run, and each run's head must depend only on the seed.
    keras.utils.set_random_seed(0)
    expected = keras.initializers.GlorotUniform()((3, 3))
    keras.utils.set_random_seed(0)
    load_backbone("resnet18", 32, weights="generated", stages=1)
    np.testing.assert_array_equal(keras.initializers.GlorotUniform()((3, 3)), expected)


def test_filter_available_backbones_logs_errors_and_raises_if_none_remain(monkeypatch, capsys):
    monkeypatch.setattr(weights, "get_download_error", lambda name: "No weights." if name == "densenet169" else "")
    assert weights.filter_available_backbones(["densenet121", "densenet169"]) == ["densenet121"]
    assert "No weights." in capsys.readouterr().err
    with pytest.raises(weights.WeightsUnavailableError, match="No weights"):
        weights.filter_available_backbones(["densenet169"])


@pytest.mark.slow
def test_fit_rejects_backbone_without_weights():
    with pytest.raises(InputError, match="without weights"):
        fit(create_tiny_job(lambda: build_classifier(load_backbone("resnet18", 16, weights=None, stages=1))))


@pytest.mark.slow
def test_densenet169_trains_with_generated_weights(demo):
    definitions = find_study("densenet").load_definitions(depths=[169], image_size=32, epochs=3)
    run = fit(definitions["make_jobs"](demo.subset(np.arange(0, len(demo), 8)))[0])
    assert run.metadata["parameters"] == 12_642_880 + 1665  # the count in keras.applications, plus the head
    assert run.metadata["weights"] == "generated"
    assert run.history.loss.notna().all()
