"""Training a head on the cached features of a frozen backbone."""

import os
from dataclasses import replace
from functools import partial

import keras
import numpy as np
import pytest
from keras import layers
from tiny import build_classifier, create_tiny_job
from tqdm import tqdm

from pneumo_keras.messages import InputError
from pneumo_keras.training import Hardware, fit
from pneumo_keras.training.backbones import features
from pneumo_keras.training.backbones.features import FeatureCache, enumerate_view_samples
from pneumo_keras.training.backbones.views import CHUNK_SIZE
from pneumo_keras.training.inference import convert_to_model_input
from pneumo_keras.training.input_pipeline import BatchDataset
from pneumo_keras.training.model_graph import split_frozen_backbone

flip_horizontally = partial(np.flip, axis=2)


def add_noise(images):
    return images + np.random.normal(0, 5, images.shape)


def build_backbone(seed=0):
    convolution = layers.Conv2D(4, 3, kernel_initializer=keras.initializers.HeNormal(seed))
    return keras.Sequential(
        [keras.Input((16, 16, 3)), convolution, layers.BatchNormalization(), layers.Activation("silu")]
    )


def build_frozen_model(*head_layers):
    backbone = build_backbone()
    backbone.trainable = False
    return build_classifier(backbone, *head_layers)


def build_pooled_model():
    return build_frozen_model(layers.GlobalAveragePooling2D())


@pytest.fixture
def backbone_batch_sizes(monkeypatch, cold_cache):
    """The size of each batch that the feature cache passes to a backbone."""
    batch_sizes = []

    def create_recording_predictor(model, model_key, image_count):
        def predict_batch(batch):
            batch_sizes.append(len(batch))
            return model.predict_on_batch(batch)

        return predict_batch

    monkeypatch.setattr(features, "create_fast_predictor", create_recording_predictor)
    return batch_sizes


@pytest.mark.slow
@pytest.mark.parametrize(
    "build_model", [build_pooled_model, lambda: build_frozen_model(layers.Conv2D(2, 3))], ids=["vector", "map"]
)
def test_saved_model_matches_predictions_from_cached_features(build_model):
    run = fit(create_tiny_job(build_model, views=[None, flip_horizontally], epochs=2))
    model = keras.saving.load_model(run.directory / "model.keras")
    test_images = run.get_images("test")
    expected = model.predict_on_batch(convert_to_model_input(model, test_images.pixels(16)))[:, 0]
    np.testing.assert_allclose(run.predictions.query("subset == 'test'").probability, expected, atol=1e-3)
    np.testing.assert_allclose(run.predict(test_images).probability, expected, atol=1e-3)


@pytest.mark.slow
def test_training_on_cached_features_matches_end_to_end_training():
    cached_job = replace(create_tiny_job(build_pooled_model, epochs=3), hardware=Hardware())
    # Any augmentation disables the feature cache.
    end_to_end_job = replace(cached_job, recipe=replace(cached_job.recipe, augmentation=layers.Identity))
    expected = fit(end_to_end_job).predictions.probability
    np.testing.assert_allclose(fit(cached_job).predictions.probability, expected, atol=1e-5)


@pytest.mark.slow
def test_features_are_computed_once_for_all_epochs_and_seeds(backbone_batch_sizes, demo):
    views = [None, flip_horizontally, add_noise, add_noise]
    for seed in (0, 1):
        fit(create_tiny_job(build_pooled_model, seed, views=views, epochs=3))
    assert sum(backbone_batch_sizes) == len(views) * len(demo)


def test_cache_path_depends_on_weights_view_and_images(demo):
    def get_path(view=None, dataset=demo, seed=0):
        return FeatureCache(build_backbone(seed), dataset, [(view, 0)]).paths[0]

    paths = [
        get_path(),
        get_path(seed=1),
        get_path(view=flip_horizontally),
        get_path(view=partial(np.flip, axis=1)),
        get_path(dataset=demo.subset(np.arange(9))),
    ]
    assert get_path() == paths[0]
    assert len(set(paths)) == len(paths)


@pytest.mark.parametrize("kept_fraction", [0, 0.0001, 0.5, 0.999])
def test_truncated_file_resumes_with_identical_features(backbone_batch_sizes, demo, kept_fraction):
    cache = FeatureCache(build_backbone(), demo, enumerate_view_samples([add_noise, add_noise]))
    first_sample, second_sample = map(np.array, cache.load())
    assert isinstance(cache.load()[0], np.memmap)
    assert not np.array_equal(first_sample, second_sample)

    os.truncate(cache.paths[0], int(kept_fraction * cache.paths[0].stat().st_size))
    backbone_batch_sizes.clear()
    np.testing.assert_array_equal(cache.load()[0], first_sample)
    assert 0 < sum(backbone_batch_sizes) <= (1 - kept_fraction) * len(demo) + CHUNK_SIZE


def test_progress_bar_resumes_at_cached_row(backbone_batch_sizes, demo, monkeypatch):
    cache = FeatureCache(build_backbone(), demo, [(None, 0)])
    cache.load()
    os.truncate(cache.paths[0], len(cache.header) + (CHUNK_SIZE + 1) * cache.bytes_per_row)
    progress_bars = []

    def record_progress_bar(description, total, initial):
        progress_bars.append(tqdm(total=total, initial=initial))
        return progress_bars[-1]

    monkeypatch.setattr(features, "create_progress_bar", record_progress_bar)
    cache.load()
    assert [(bar.initial, bar.n, bar.total) for bar in progress_bars] == [(CHUNK_SIZE, len(demo), len(demo))]


def test_views_are_sampled_uniformly_and_independently_per_epoch():
    rows = np.arange(400)
    inputs_by_view = [np.full(400, view_index) for view_index in range(4)]
    batches = BatchDataset((inputs_by_view, rows, rows), rows, 400, epochs=range(5), seed=0)
    view_indices = []
    for epoch in range(5):
        inputs, shuffled_rows, _ = batches[epoch]
        view_indices.append(inputs[np.argsort(shuffled_rows[:, 0])])
    view_indices = np.array(view_indices)
    assert np.bincount(view_indices.ravel()) / view_indices.size == pytest.approx([0.25] * 4, abs=0.03)
    assert (view_indices[1:] == view_indices[:-1]).mean() == pytest.approx(0.25, abs=0.04)


def test_frozen_backbone_excludes_random_and_stateful_layers():
    backbone, _ = split_frozen_backbone(build_frozen_model(layers.Dropout(0.5), layers.MaxPooling2D()))
    assert backbone.output_shape == (None, 14, 14, 4)
    assert split_frozen_backbone(build_classifier(layers.RandomFlip(), layers.Conv2D(2, 3, trainable=False))) is None
    assert split_frozen_backbone(build_classifier(layers.BatchNormalization(center=False, scale=False))) is None


@pytest.mark.slow
def test_fit_rejects_views_without_frozen_backbone():
    with pytest.raises(InputError, match="no frozen backbone"):
        fit(create_tiny_job(views=[flip_horizontally]))
