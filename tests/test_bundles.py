"""Loading a bundle and running inference with it."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

from pneumo_keras import predict
from pneumo_keras.bundles.bundle import Bundle, compute_checksums
from pneumo_keras.bundles.preprocessing import stack_pixels
from pneumo_keras.cli import main
from pneumo_keras.messages import InputError
from pneumo_keras.training.inference import convert_to_model_input

FORMAT_1_BUNDLE = Path(__file__).parent / "fixtures/0.3.0/bundle"


def read_images(bundle, paths):
    return [bundle.preprocess_file(path) for path in paths]


def test_shipped_onnx_model_matches_keras_model(demo):
    bundle = Bundle()
    model = bundle.load_keras_model()
    images = read_images(bundle, demo.paths[::40])
    probabilities, _ = bundle.score_images(images)
    expected = model(convert_to_model_input(model, stack_pixels(images)))[:, 0]
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)


def test_shipped_bundle_is_small_and_states_its_validity():
    bundle = Bundle()
    assert (bundle.directory / "model.onnx").stat().st_size <= 5e6
    assert "shown to work on one hospital's children only" in (bundle.directory / "README.md").read_text()


def test_probabilities_do_not_depend_on_batch_composition(demo):
    bundle = Bundle()
    images = read_images(bundle, demo.paths[:70])
    all_probabilities, _ = bundle.score_images(images)
    sample_probabilities, _ = bundle.score_images(images[::23])
    np.testing.assert_allclose(all_probabilities[::23], sample_probabilities, atol=1e-6)


@pytest.mark.slow
def test_probabilities_are_equal_across_runtime_compilations(demo):
    images = read_images(Bundle(), demo.paths[:2])
    probabilities = [Bundle().score_images(images)[0] for _ in range(30)]
    assert np.ptp(probabilities, axis=0).max() < 1e-6


def test_corrupt_bundle_raises_input_error(tmp_path):
    directory = shutil.copytree(FORMAT_1_BUNDLE, tmp_path / "bundle")
    os.truncate(directory / "model.onnx", 100)
    with pytest.raises(InputError, match=r"model\.onnx does not match its checksum"):
        Bundle(directory)


def remove_config(members):
    del members["config.json"]


def use_unknown_layer(members):
    config = json.loads(members["config.json"])
    config["config"]["layers"][-1] |= {"module": None, "class_name": "MyLayer", "registered_name": "MyLayer"}
    members["config.json"] = json.dumps(config)


def truncate_weights(members):
    members["model.weights.h5"] = members["model.weights.h5"][:100]


@pytest.mark.parametrize(
    ("edit_members", "expected_cause"),
    [(remove_config, "config.json"), (use_unknown_layer, "MyLayer"), (truncate_weights, "truncated")],
)
def test_unloadable_keras_model_raises_input_error(tmp_path, demo, edit_members, expected_cause):
    directory = shutil.copytree(FORMAT_1_BUNDLE, tmp_path / "bundle")
    with zipfile.ZipFile(directory / "model.keras") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    edit_members(members)
    with zipfile.ZipFile(directory / "model.keras", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    metadata = json.loads((directory / "bundle.json").read_text()) | {"sha256": compute_checksums(directory)}
    (directory / "bundle.json").write_text(json.dumps(metadata))

    with pytest.raises(InputError, match=rf"cannot load .*model\.keras: .*{expected_cause}"):
        Bundle(directory).load_keras_model()
    assert predict(demo.paths[0], model=directory, score_all=True).probability.notna().all()


def test_newer_format_raises_input_error(tmp_path):
    (tmp_path / "bundle.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="later release"):
        Bundle(tmp_path)


def test_format_1_bundle_reproduces_its_stored_predictions(tmp_path):
    rng = np.random.RandomState(0)
    expected = pd.read_csv(FORMAT_1_BUNDLE / "answers.csv")
    paths = [tmp_path / name for name in expected.image]
    for path, max_gray_level in zip(paths, range(40, 250, 30), strict=True):
        noise = Image.fromarray(rng.randint(0, max_gray_level, (20, 24), "uint8"))
        ImageOps.expand(noise, border=5, fill=90).save(path)
    table = predict(*paths, model=FORMAT_1_BUNDLE, score_all=True)
    np.testing.assert_allclose(table.probability, expected.probability, atol=1e-5)
    assert (table.note != "").tolist() == expected.note.notna().tolist()


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("predict {root}/missing", "missing"),
        ("predict {root} --model {root}", "not a complete bundle"),
        ("predict {root} --out {root}/image.png", ".csv"),
        ("predict {root} --threshold 50", "between 0 and 1"),
        ("evaluate --data demo --out {root}", "not an evaluation"),
        ("evaluate --data demo --prevalence 5 --out {root}/new", "0.05 for 5%"),
        ("evaluate --data demo --subset others --out {root}/new", "test, train, val"),
        ("train --data demo --out {root}", "not a bundle"),
        ("train --data demo --out {root}/new -p epoch 1", "'epoch'"),
        ("train --data demo --out {root}/new --unlike {root}/missing", "missing"),
        ("train --data demo --out {root}/new --from robust-cnn -p image_size 64", "'image_size'"),
        ("export texture-mlp --out {root}/new", "no image model"),
        ("export densenet --out {root}/new", "pneumo reproduce densenet"),
    ],
)
def test_bundle_commands_reject_invalid_arguments(write_images, cold_cache, capsys, command, expected_message):
    root = write_images("image.png")
    original_bytes = (root / "image.png").read_bytes()
    assert main([argument.format(root=root) for argument in command.split()]) == 2
    assert expected_message in capsys.readouterr().err
    assert [path.read_bytes() for path in root.iterdir()] == [original_bytes]
