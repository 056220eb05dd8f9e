"""Fitting and applying the out-of-distribution (OOD) detector."""

import numpy as np
import pytest
from PIL import Image, ImageOps
from tiny import create_tiny_job

from pneumo_keras import export, predict
from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.bundles.ood_detection import Gaussian
from pneumo_keras.bundles.ood_training import find_min_image_size
from pneumo_keras.bundles.preprocessing import PreprocessedImage
from pneumo_keras.bundles.rejection_messages import REJECTION_MESSAGES
from pneumo_keras.cli import main
from pneumo_keras.training import fit


def write_transformed_images(paths, transform, directory):
    directory.mkdir()
    for index, path in enumerate(paths):
        transform(Image.open(path)).save(directory / f"{index}.png")
    return directory


def compute_rejection_rate(*paths):
    return predict(*paths).note.str.startswith("out of scope").mean()


@pytest.mark.slow
def test_gaussian_returns_mahalanobis_distance():
    standard_deviations = np.array([9, 7, 5, 3, 1, 1, 1, 1])
    gaussian = Gaussian.fit(np.random.RandomState(0).normal(3, standard_deviations, (20_000, 8)))
    distances = gaussian.compute_distances(3 + 4 * np.diag(standard_deviations))
    assert distances == pytest.approx([4] * 8, rel=0.05)


def test_nan_features_are_rejected():
    image = PreprocessedImage(np.zeros(0), shorter_side=999)
    assert Bundle().ood_detector.find_rejection_reasons([image], np.full((1, 3200), np.nan)) == ["outlier"]


@pytest.mark.parametrize(("shorter_side", "expected"), [(500, 24), (12, 12)])
def test_min_image_size_preserves_accuracy_and_accepts_validation_images(shorter_side, expected):
    stripes = np.tile(np.repeat(np.array([0, 255], "uint8"), 4), (80, 10))  # 10 periods, which 16 pixels cannot resolve

    def detect_stripes(pixels):
        return pixels.std(axis=(1, 2)) > 40, None

    images = [PreprocessedImage(stripes, shorter_side), PreprocessedImage(np.zeros_like(stripes), shorter_side)]
    assert find_min_image_size(detect_stripes, images, labels=np.array([1, 0]), threshold=0.5) == expected


@pytest.mark.slow
def test_exported_detector_rejects_each_class_with_its_message(tmp_path):
    def darken(image):
        return image.point(lambda gray_level: gray_level // 2)

    run = fit(create_tiny_job(epochs=3))
    test_paths = run.get_images("test").paths
    ood_directory = write_transformed_images(run.get_images("train").paths, darken, tmp_path / "examples")
    bundle_directory = export(run, tmp_path / "model", unlike=ood_directory)

    transforms = {"unlike": darken, "inverted": ImageOps.invert, "turned": lambda image: image.rotate(180)}
    for class_name, transform in transforms.items():
        directory = write_transformed_images(test_paths, transform, tmp_path / class_name)
        notes = predict(directory, model=bundle_directory).note
        assert (notes == f"out of scope: {REJECTION_MESSAGES[class_name]}").mean() > 0.8
    assert predict(*test_paths, model=bundle_directory).prediction.notna().mean() > 0.8

    command = ["predict", str(tmp_path / "inverted"), "--model", str(bundle_directory)]
    command += ["--out", str(tmp_path / "table.csv")]
    assert main(command) == 0
    assert main(command) == 0  # overwrites a table of rejections


@pytest.mark.slow
def test_shipped_detector_rejection_rates_on_real_radiographs(real_data, tmp_path):
    adult_paths = sorted((real_data / "nih-sample/images").iterdir())[::5]
    assert compute_rejection_rate(*adult_paths) >= 0.97

    paths = sorted((real_data / "kermany-224").rglob("test/*/*.jpeg"))[::10]
    padded = write_transformed_images(paths, lambda image: ImageOps.pad(image, (224, 300)), tmp_path / "padded")
    cropped = write_transformed_images(paths, lambda image: image.crop((0, 0, 112, 224)), tmp_path / "cropped")
    assert compute_rejection_rate(padded) <= 0.1
    assert compute_rejection_rate(cropped) >= 0.95
