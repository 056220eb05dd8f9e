"""The model card's ONNX Runtime script, and its advice on other hospitals."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from pneumo_keras import predict
from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.bundles.model_card import render_model_card
from pneumo_keras.data.resizing import RESIZE_METHODS

TINY_BUNDLE = Path(__file__).parent / "fixtures/0.5.1/bundle"


@pytest.fixture
def run_card_script(monkeypatch, capsys):
    """Return a function that runs the script of a bundle's card, and returns its output rows and its globals."""

    def run(bundle, paths):
        [script] = re.findall(r"(?s)```python\n(.*?)```", render_model_card(bundle.metadata))
        assert "pneumo_keras" not in script
        monkeypatch.chdir(bundle.directory)
        monkeypatch.setattr(sys, "argv", ["script.py", *map(str, paths)])
        namespace = {}
        exec(script, namespace)
        return np.array([line.split("\t")[1:] for line in capsys.readouterr().out.splitlines()], float), namespace

    return run


@pytest.fixture(scope="module")
def image_paths(demo, tmp_path_factory):
    """Large files with random borders, color modes and EXIF orientations, and one file that is all border."""
    directory = tmp_path_factory.mktemp("images")
    rng = np.random.RandomState(0)
    for index, (mode, suffix) in enumerate([("L", "jpg"), ("RGB", "jpg"), ("L", "png"), ("RGBA", "png"), ("P", "png")]):
        image = Image.open(demo.paths[index]).convert("L").resize(tuple(rng.randint(500, 800, 2)))
        for _ in range(index % 3):
            image = ImageOps.expand(image, tuple(rng.randint(0, 90, 4)), int(rng.randint(256)))
        image = image.convert(mode)
        if mode == "RGBA":
            image.putalpha(200)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = int(rng.randint(1, 9))
        image.save(directory / f"{index}.{suffix}", exif=exif)
    Image.linear_gradient("L").save(directory / "gradient.png")
    return sorted(directory.iterdir())


def assert_script_matches_predict(run_card_script, bundle, paths):
    outputs, namespace = run_card_script(bundle, paths)
    expected = predict(*paths, model=bundle.directory, score_all=True)
    np.testing.assert_allclose(outputs[:, 0], expected.probability, atol=1e-4)
    assert outputs[:, 1].tolist() == expected.prediction.tolist()
    for path in paths:
        np.testing.assert_array_equal(namespace["load_pixels"](path)[..., 0], bundle.preprocess_file(path).pixels)


def test_script_matches_predict_for_shipped_model(run_card_script, image_paths):
    assert_script_matches_predict(run_card_script, Bundle(), image_paths)


@pytest.mark.parametrize(("resize_method", "trim"), [*((method, True) for method in RESIZE_METHODS), ("fast", False)])
def test_script_matches_predict_for_any_preprocessing(run_card_script, image_paths, tmp_path, resize_method, trim):
    directory = shutil.copytree(TINY_BUNDLE, tmp_path / "bundle", copy_function=shutil.copyfile)
    metadata = Bundle(directory).metadata
    metadata["preprocessing"] |= {"resize_method": resize_method, "trim": trim}
    (directory / "bundle.json").write_text(json.dumps(metadata))
    assert_script_matches_predict(run_card_script, Bundle(directory), image_paths)


def test_script_refuses_16_bit_image(run_card_script, tmp_path):
    Image.new("I;16", (64, 64), 4000).save(tmp_path / "image.png")
    with pytest.raises(ValueError, match="not an 8-bit image"):
        run_card_script(Bundle(TINY_BUNDLE), [tmp_path / "image.png"])


def test_card_names_next_step_for_another_hospital():
    model_card = render_model_card(Bundle().metadata)
    assert re.search(r"(?s)another hospital.*pneumo evaluate.*pneumo train .*--from", model_card)
