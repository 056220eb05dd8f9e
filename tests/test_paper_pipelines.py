"""The recipes read, split and augment images as the libraries in the papers do."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.legacy.preprocessing.image import apply_affine_transform
from PIL import Image
from sklearn.metrics import confusion_matrix
from sklearn.utils.class_weight import compute_class_weight
from tiny import build_classifier, create_tiny_job

from pneumo_keras import export
from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.data import load_dataset, make_split, read_image
from pneumo_keras.evaluation import score
from pneumo_keras.messages import InputError
from pneumo_keras.paths import REFERENCE_REPORTS_DIRECTORY
from pneumo_keras.reporting.records import Records
from pneumo_keras.studies import find_study
from pneumo_keras.training import fit, load_released_model, load_run


@pytest.mark.parametrize("shape", [(301, 457), (64, 40), (20, 20)])
def test_resize_methods_match_their_libraries(tmp_path, shape):
    pixels = np.random.RandomState(0).randint(0, 256, shape, "uint8")
    path = tmp_path / "image.png"
    Image.fromarray(pixels).save(path)
    expected = tf.image.resize(pixels[..., None], (32, 32))[..., 0]
    np.testing.assert_allclose(read_image(path, 32, "bilinear"), expected, atol=0.51)
    expected = tf.image.resize(pixels[..., None], (32, 32), antialias=True)[..., 0]
    np.testing.assert_allclose(read_image(path, 32, "antialiased"), expected, atol=1.1)
    expected = keras.utils.load_img(path, "grayscale", (32, 32))
    np.testing.assert_array_equal(read_image(path, 32, "nearest"), expected)


def test_recipe_rejects_unknown_resize_method():
    with pytest.raises(InputError, match=r"resize.*'cubic'"):
        create_tiny_job(resize="cubic")


@pytest.mark.slow
def test_resize_method_applies_to_external_images_stored_runs_and_bundles(demo, tmp_path):
    run = fit(create_tiny_job(resize="nearest"))
    external = demo.subset(run.split.test)
    expected = run.predictions.query("subset == 'test'").probability
    np.testing.assert_allclose(run.predict(external).probability, expected, atol=1e-5)
    np.testing.assert_allclose(load_run(run.id).predict(external).probability, expected, atol=1e-5)
    assert run.describe()["resize"] == "nearest"

    bundle = Bundle(export(run, tmp_path / "bundle"))
    path = external.paths[0]
    np.testing.assert_array_equal(
        bundle.preprocess_file(path, keep_untrimmed=True).untrimmed_pixels, read_image(path, 16, "nearest")
    )


def test_validation_seed_matches_keras_validation_split(demo):
    options = {"validation_split": 0.2, "subset": "validation", "seed": 123, "verbose": False}
    expected = keras.utils.image_dataset_from_directory(demo.root / "train", **options).file_paths
    split = make_split(demo, "official", 5, random_validation=0.2, validation_seed=123)
    assert sorted(map(str, demo.subset(split.validation).paths)) == sorted(expected)


def test_small_cnn_split_and_class_weights_match_repository():
    job = find_study("small-cnn").build_jobs(data="recorded")[0]
    labels = load_dataset("recorded").manifest.label[job.split.train]
    assert np.bincount(labels).tolist() == [1108, 3065]
    training_set_weights = compute_class_weight("balanced", classes=np.array([0, 1]), y=labels)
    assert training_set_weights == pytest.approx([1.883, 0.681], abs=5e-4)  # the values in the post
    assert job.recipe.class_weights == pytest.approx({0: 1.945, 1: 0.673}, abs=5e-4)


@pytest.mark.parametrize("flip_sign", [1, -1])
def test_random_affine_matches_image_data_generator(demo, flip_sign):
    image = demo.pixels(64)[0, ..., None].astype("float32")
    expected = apply_affine_transform(
        image, theta=4, tx=0.1 * 64, ty=-0.05 * 64, shear=11, row_axis=0, col_axis=1, channel_axis=2
    )
    layer = find_study("efficientnet").load_definitions()["build_augmentation"]()
    parameters = np.array([[np.radians(4)], [0.1], [-0.05], [np.radians(11)], [flip_sign]], "float32")
    transformed = layer.apply_transform(image[None], *parameters)[0]
    np.testing.assert_allclose(transformed, expected[:, ::flip_sign], atol=0.01)


def test_efficientnet_trains_only_requested_variations():
    study = find_study("efficientnet")
    assert {job.name for job in study.build_jobs(data="recorded")} == {"efficientnet-b4"}
    job = study.build_jobs(data="recorded", variations="380px-frozen,224px-fine-tuned")[-1]
    assert job.settings == {"varies": "efficientnet-b4", "image_size": 224, "fine_tune": True}
    assert job.recipe.augmentation
    with pytest.raises(InputError, match="'512px'"):
        study.build_jobs(data="recorded", variations="512px")


def test_load_released_model_verifies_and_caches_download(tmp_path, cold_cache):
    path = tmp_path / "model.keras"
    build_classifier().save(path)
    checksum = hashlib.sha256(path.read_bytes()).hexdigest()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/model.keras"
        with pytest.raises(InputError, match="does not have the SHA-256"):
            load_released_model(url, "0" * 64)
        with pytest.raises(InputError, match=r"Could not download.*save that file as"):
            load_released_model(f"{url}.missing", checksum)
        assert load_released_model(url, checksum).input_shape == (None, 16, 16, 3)
        server.shutdown()
    assert load_released_model(url, checksum).output_shape == (None, 1)


def test_released_small_cnn_predictions_match_repository_plots():
    records = Records.read(REFERENCE_REPORTS_DIRECTORY / "small-cnn")
    predictions = records.select("released_predictions", subset="test")
    assert confusion_matrix(predictions.label, predictions.prediction).ravel().tolist() == [117, 117, 3, 387]
    assert score(predictions, "auc") == pytest.approx(0.9436, abs=5e-5)
