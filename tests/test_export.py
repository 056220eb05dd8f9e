"""`pneumo export` and `pneumo train`."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny import create_tiny_job

from pneumo_keras import export, predict, runs, train
from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.bundles.model_card import render_model_card
from pneumo_keras.bundles.preprocessing import stack_pixels
from pneumo_keras.cli import main
from pneumo_keras.data import load_dataset, make_split
from pneumo_keras.messages import InputError
from pneumo_keras.training import fit, load_run
from pneumo_keras.training.inference import convert_to_model_input

FORMAT_1_BUNDLE = Path(__file__).parent / "fixtures/0.3.0/bundle"


@pytest.fixture(scope="module")
def run():
    return fit(create_tiny_job(epochs=3, threshold=0.6))


@pytest.fixture(scope="module")
def bundle(run, tmp_path_factory):
    return Bundle(export(run, tmp_path_factory.mktemp("models") / "tiny"))


def read_model_card(directory):
    return (directory / "README.md").read_text()


def test_bundle_reproduces_predictions_of_its_run(run, bundle):
    test_set = run.get_images("test")
    table = predict(*test_set.paths, model=bundle.directory, score_all=True)
    trimmed_pixels = stack_pixels([bundle.preprocess_file(path) for path in test_set.paths])
    expected = run.model(convert_to_model_input(run.model, trimmed_pixels))[:, 0]
    np.testing.assert_allclose(table.probability, expected, atol=1e-5)
    assert table.prediction.tolist() == (table.probability >= 0.6).tolist()
    accuracy = (table.prediction == test_set.manifest.label).mean()
    assert bundle.metadata["scores"]["test"]["accuracy"] == pytest.approx(accuracy)


def test_threshold_argument_overrides_stored_threshold(run, bundle):
    paths = run.get_images("test").paths
    probabilities = predict(*paths, model=bundle.directory, score_all=True).probability
    threshold = probabilities.median()
    table = predict(*paths, model=bundle.directory, score_all=True, threshold=threshold)
    assert table.prediction.tolist() == (probabilities >= threshold).tolist()


def test_model_card_states_only_applicable_caveats(bundle):
    model_card = read_model_card(bundle.directory)
    assert "Trained on synthetic images" in model_card
    assert "data leakage" not in model_card
    assert "adapting" not in model_card


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(0.05, 0.2, "increased accuracy"), (-0.2, -0.05, "decreased accuracy"), (-0.1, 0.1, "did not change accuracy")],
)
def test_model_card_reports_fine_tuning_outcome(low, high, expected):
    difference = (low + high) / 2
    accuracy = {"before": 0.7, "after": 0.7 + difference, "difference": difference, "low": low, "high": high}
    model_card = render_model_card(Bundle().metadata | {"adaptation": {"accuracy": accuracy}})
    assert f"On the same 624 held-out images, adapting the model {expected}" in model_card


def test_model_card_escapes_user_text():
    model_card = render_model_card(Bundle().metadata | {"name": "<b>*name*", "pretrained": "<b>*weights*"})
    assert model_card.count("&lt;b&gt;&#42;") == 2


@pytest.mark.slow
def test_model_card_warns_of_data_leakage(run, demo, tmp_path):
    random_split_job = replace(run.job, split=make_split(demo, "random"))
    assert "is affected by data leakage" in read_model_card(export(fit(random_split_job), tmp_path / "random"))

    anonymous_dataset = replace(demo, manifest=demo.manifest.assign(patient_source="", patient=demo.manifest.image))
    anonymous_job = replace(run.job, dataset=anonymous_dataset)
    assert "may be affected by data leakage" in read_model_card(export(fit(anonymous_job), tmp_path / "anonymous"))


@pytest.mark.slow
def test_reexport_preserves_scores_and_run_type(bundle, tmp_path):
    reexported = Bundle(export(bundle.directory, tmp_path / "reexported", data="demo"))
    assert reexported.metadata["scores"] == bundle.metadata["scores"]
    assert reexported.run_type == "demo"


def test_reexport_rejects_different_dataset(demo, tmp_path):
    train_directory = shutil.copytree(demo.root / "train", tmp_path / "train-only")
    with pytest.raises(InputError, match="trained on other images"):
        export(FORMAT_1_BUNDLE, tmp_path / "reexported", data=train_directory)


def test_reexport_requires_data(tmp_path):
    with pytest.raises(InputError, match="requires --data"):
        export(FORMAT_1_BUNDLE, tmp_path / "reexported")


@pytest.mark.parametrize(("name", "message"), [("columns", "with --column,"), ("kind", "Unknown parameter")])
def test_train_names_only_existing_options_for_run_parameters(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        train("demo", tmp_path / "model", parameters={name: "value"})


def test_train_rejects_parameter_that_fails_in_build_model(tmp_path):
    with pytest.raises(InputError, match="'frozen_stages': 4"):
        train("demo", tmp_path / "model", parameters={"frozen_stages": 4})


@pytest.mark.slow
def test_reexport_rejects_custom_split(tmp_path):
    rng = np.random.RandomState(0)
    for index in range(40):  # noise, because the synthetic radiographs are near-duplicates of each other
        class_directory = tmp_path / "images" / ("NORMAL", "PNEUMONIA")[index % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.randint(0, 256, (64, 64), "uint8")).save(class_directory / f"{index}.png")
    dataset = load_dataset(tmp_path / "images")
    job = replace(create_tiny_job(), dataset=dataset, split=make_split(dataset, "grouped", seed=0))
    standard_bundle = export(fit(job), tmp_path / "standard")
    reexported = export(standard_bundle, tmp_path / "reexported", data=dataset.root)
    assert Bundle(reexported).metadata["scores"] == Bundle(standard_bundle).metadata["scores"]

    custom_split = replace(make_split(dataset, "grouped", seed=1), seed=0)  # same name, seed and sizes; other images
    assert len(custom_split.train) == len(job.split.train)
    assert np.isin(job.split.test, custom_split.train).any()
    custom_bundle = export(fit(replace(job, split=custom_split)), tmp_path / "custom")
    with pytest.raises(InputError, match="training images differ from split=grouped, seed=0"):
        export(custom_bundle, tmp_path / "rejected", data=dataset.root)


@pytest.mark.slow
def test_train_writes_quantized_bundle_that_matches_keras_model(demo, cold_cache, tmp_path):
    command = "train --data demo --quick -p epochs 1 -p image_size 32 --out"
    assert main([*command.split(), str(tmp_path / "model")]) == 0
    bundle = Bundle(tmp_path / "model")
    assert bundle.name == "robust-cnn"
    assert bundle.metadata["weight_bits"] == 8
    assert bundle.metadata["bytes"]["model.onnx"] < 5e6
    [stored_run] = runs().query("model == 'robust-cnn'").itertuples()
    assert stored_run.parameters == "epochs=1 image_size=32"
    assert load_run(stored_run.id).metadata["quick"]

    table = predict(demo.paths[0], model=bundle.directory, score_all=True)
    model = bundle.load_keras_model()
    expected = model(convert_to_model_input(model, stack_pixels([bundle.preprocess_file(demo.paths[0])])))[:, 0]
    np.testing.assert_allclose(table.probability, expected, atol=1e-3)
