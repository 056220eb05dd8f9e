"""Keeping a base bundle's rejections after fine-tuning."""

import shutil

import numpy as np
import pytest
from PIL import Image
from tiny import build_classifier, create_conv_block, create_tiny_job

from pneumo_keras import export, predict, train
from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.bundles.corruptions import CORRUPTIONS
from pneumo_keras.bundles.ood_detection import Gaussian, OODDetector
from pneumo_keras.bundles.ood_inheritance import inherit_checks
from pneumo_keras.bundles.preprocessing import PreprocessedImage
from pneumo_keras.bundles.training_notes import CHECK_DESCRIPTIONS, describe_inherited_checks
from pneumo_keras.training import fit

IMAGE_COUNT = 400


def sample_features(center, seed=0):
    return np.random.RandomState(seed).normal(center, 1, (IMAGE_COUNT, 2))


def create_images(count, shorter_side=100):
    return [PreprocessedImage(np.zeros(0), shorter_side)] * count


def create_gaussian(center):
    return Gaussian(np.array(center, float), np.eye(1, 2), np.ones(2))


def create_base_detector():
    """Reject x > 4 as "unlike", y > 4 as "turned", a distance over 30 and a side under 50."""
    return OODDetector(create_gaussian((0, 0)), 30, 50, ["unlike", "turned"], np.eye(2), np.array([-4.0, -4.0]))


def adapt_detector(base_detector, features, shorter_side=100):
    """Inherit into a detector whose own checks accept everything."""
    gaussian = create_gaussian(np.median(features, axis=0))
    detector = OODDetector(gaussian, 1000, 0, [], np.zeros((0, 2)), np.zeros(0))
    images = create_images(len(features), shorter_side)
    return inherit_checks(detector, base_detector, images, features, gaussian.compute_distances(features))


def find_reasons(detector, features):
    return detector.find_rejection_reasons(create_images(len(features)), np.array(features, float))


def sample_plane():
    return np.random.RandomState(0).uniform(-40, 40, (5000, 2))


@pytest.mark.parametrize("unsuitable_count", [0, 12])
def test_uncontradicted_checks_are_unchanged(unsuitable_count):
    features = sample_features((0, 0))
    features[:unsuitable_count] = (20, 0)
    detector, contradictions = adapt_detector(create_base_detector(), features)
    assert contradictions == {}
    assert find_reasons(detector, sample_plane()) == find_reasons(create_base_detector(), sample_plane())
    assert detector.min_image_size == 50


@pytest.mark.parametrize("seed", range(3))
def test_contradicted_check_is_relaxed_only_near_fine_tuning_images(seed):
    detector, contradictions = adapt_detector(create_base_detector(), sample_features((10, 0), seed))
    assert contradictions == {"unlike": 1.0}
    assert find_reasons(detector, sample_features((10, 0), seed + 1)).count("") > 0.9 * IMAGE_COUNT

    distant = sample_plane()[np.linalg.norm(sample_plane() - (10, 0), axis=1) > 4]
    is_accepted = np.array(find_reasons(detector, distant)) == ""
    np.testing.assert_array_equal(is_accepted, np.array(find_reasons(create_base_detector(), distant)) == "")
    assert find_reasons(detector, [(10, 5), (10, -10)]) == ["turned", "outlier"]


def test_smaller_images_contradict_only_size_check():
    detector, contradictions = adapt_detector(create_base_detector(), sample_features((0, 0)), shorter_side=30)
    assert contradictions == {"too_small": 1.0}
    assert detector.min_image_size == 30


def test_second_generation_keeps_checks_of_both_ancestors_after_saving(tmp_path):
    first, _ = adapt_detector(create_base_detector(), sample_features((10, 0)))
    second, contradictions = adapt_detector(first, sample_features((-40, 0)))
    assert contradictions == {"outlier": 1.0}

    second.save(tmp_path / "scope.npz", np.zeros((1, 4), "uint64"))
    loaded = OODDetector.load(tmp_path / "scope.npz", second.max_distance)
    assert find_reasons(loaded, sample_plane()) == find_reasons(second, sample_plane())
    points = [(0, 0), (10, 0), (-40, 0), (20, 0), (0, 10), (0, -40)]
    assert find_reasons(loaded, points) == ["", "", "", "outlier", "turned", "outlier"]


def test_note_names_each_contradiction():
    assert CHECK_DESCRIPTIONS.keys() >= CORRUPTIONS.keys()
    base_bundle = {"checks_inherited": True, "contradictions": {"unlike": 0.98, "too_small": 0.2}}
    note = describe_inherited_checks({"base_bundle": base_bundle})
    assert "rejects 98% as similar to its `--unlike` examples, 20% as too small" in note


@pytest.mark.slow
def test_fine_tuned_bundle_keeps_unlike_examples_and_reports_thresholds(tmp_path):
    run = fit(create_tiny_job(lambda: build_classifier(*create_conv_block(), shape=(32, 32, 3)), epochs=3))
    ood_directory = tmp_path / "dark"
    ood_directory.mkdir()
    for index, path in enumerate(run.get_images("train").paths[::2]):
        Image.open(path).point(lambda gray_level: gray_level // 2).save(ood_directory / f"{index}.png")
    base = Bundle(export(run, tmp_path / "base", unlike=ood_directory))
    is_rejected = predict(ood_directory, model=base.directory).prediction.isna()
    assert is_rejected.mean() > 0.8

    adapted = Bundle(train("demo", tmp_path / "adapted", start=base.directory, parameters={"epochs": 1}))
    assert predict(ood_directory, model=adapted.directory).prediction[is_rejected].isna().all()
    model_card = (adapted.directory / "README.md").read_text()
    assert f"{base.threshold:.3f} before fine-tuning, {adapted.threshold:.3f} after" in model_card
    assert "out-of-fold predictions" in model_card

    base_weights = base.load_keras_model().get_weights()
    is_equal = list(map(np.array_equal, base_weights, adapted.load_keras_model().get_weights()))
    assert is_equal == [True] * 6 + [False] * 2  # only the Dense layer follows the feature map

    shutil.rmtree(base.directory)
    exported = Bundle(export(adapted.metadata["work"]["run"], tmp_path / "exported"))
    assert exported.threshold == adapted.threshold
    assert exported.ood_detector.check_reasons == adapted.ood_detector.check_reasons
