"""A finished run: its model, history and predictions, and how they are stored in the cache."""

import json
import platform
import timeit
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from pneumo_keras import __version__
from pneumo_keras.data import Dataset, Split
from pneumo_keras.environment import describe_machine, get_versions
from pneumo_keras.evaluation.predictions import build_prediction_table
from pneumo_keras.progress import create_progress_bar
from pneumo_keras.storage.atomic_write import acquire_lock, write_atomically
from pneumo_keras.storage.cache import load_or_create_array
from pneumo_keras.storage.csv_io import round_probability
from pneumo_keras.storage.hashing import compute_hash
from pneumo_keras.training.backbones.features import FeatureCache
from pneumo_keras.training.backbones.views import View, iterate_view_chunks
from pneumo_keras.training.backend import build_on_cpu, create_predictor
from pneumo_keras.training.cache_key import describe_view
from pneumo_keras.training.distribution import get_device_name, get_min_batch_size, get_training_precision
from pneumo_keras.training.grad_cam import create_grad_cam
from pneumo_keras.training.inference import convert_to_model_input, create_fast_predictor, predict_rows
from pneumo_keras.training.model_graph import flatten_layers, split_frozen_backbone
from pneumo_keras.training.recipe import Job
from pneumo_keras.training.run_store import RUN_FORMAT, read_run_metadata

STORED_IMAGE_COLUMNS = ["image", "sha256", "label", "patient"]
LATENCY_REPEAT_COUNT = 21
_latency_by_model_builder: dict[Callable[[], keras.Model], float] = {}


def save_run(
    directory: Path, job: Job, model: keras.Model, history: list[dict[str, float]], probabilities: dict[str, np.ndarray]
) -> None:
    """Save the trained `model` and its `probabilities` by subset. `run.json` is written last, to mark completion."""
    backbones = [layer for layer in flatten_layers(model) if hasattr(layer, "weights_source")]
    metadata = {
        "format": RUN_FORMAT,
        "pneumo_keras": __version__,
        "parameters": model.count_params(),
        "trainable_parameters": sum(int(np.prod(weight.shape)) for weight in model.trainable_weights),
        "weights": " ".join(_format_weights_source(backbone) for backbone in backbones),
        "device": get_device_name(),
        "processor": describe_machine()["processor"],
        "versions": " ".join(f"{name}={version}" for name, version in get_versions().items()),
        "precision": get_training_precision(model, job.hardware),
        "resize": job.recipe.resize,
        "replicas": job.hardware.replica_count,
        "history": history,
        "probabilities": {subset: values.tolist() for subset, values in probabilities.items()},
    }
    with write_atomically(directory / "model.keras") as staging_path:
        model.save(staging_path)
    _write_metadata(directory, metadata)


def _write_metadata(directory: Path, metadata: dict[str, Any]) -> None:
    with write_atomically(directory / "run.json") as staging_path:
        staging_path.write_text(json.dumps(metadata), encoding="utf-8")


def _format_weights_source(backbone: keras.Model) -> str:
    """Return the source of the backbone's weights, with the commit that was downloaded if none is pinned."""
    return backbone.weights_source.replace("@main", f"@{getattr(backbone, 'weights_revision', '')}")


def _measure_latency_ms(job: Job, single_image: Dataset) -> float:
    """Return the median CPU latency. It does not depend on the weights, so jobs with one `build_model` share it."""
    if job.build_model not in _latency_by_model_builder:
        with keras.device("cpu:0"):
            model = build_on_cpu(job.build_network)
            pixels = single_image.pixels(model.input_shape[1]).repeat(get_min_batch_size(), axis=0)
            predict_image = partial(create_predictor(model), convert_to_model_input(model, pixels))
            durations = timeit.repeat(predict_image, number=1, repeat=LATENCY_REPEAT_COUNT)
        _latency_by_model_builder[job.build_model] = round(1000 * float(np.median(durations)), 2)
    return _latency_by_model_builder[job.build_model]


class Run(ABC):
    """A finished run, as `fit` and `load_run` return it.

    Attributes:
        directory: The run's directory in the cache.
        metadata: The content of its `run.json`.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.metadata = read_run_metadata(directory)

    def __repr__(self) -> str:
        return f"Run({self.id})"

    @property
    def id(self) -> str:
        """The id that `pneumo runs` lists, and that `load_run` and `pneumo export` take."""
        return self.directory.name

    @property
    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """The values of the `model`, `split` and `seed` columns in the run's tables."""

    @property
    @abstractmethod
    def dataset(self) -> Dataset:
        """The dataset that `split` indexes."""

    @property
    @abstractmethod
    def split(self) -> Split:
        """The row indices of the training, validation and test images."""

    @property
    @abstractmethod
    def threshold(self) -> float:
        """The decision threshold: the lowest probability that is predicted positive."""

    @abstractmethod
    def load_model(self) -> keras.Model:
        """Load the trained model from the cache.

        Returns:
            A new instance, which can be modified without affecting `model`.
        """

    @cached_property
    def model(self) -> keras.Model:
        """The trained model, with the layers that the user built and no CPU optimizations."""
        return self.load_model()

    @property
    def resize(self) -> str:
        """The method by which the training images were resized."""
        return self.metadata.get("resize", "fast")

    @property
    def history(self) -> pd.DataFrame:
        """A table with one row per epoch: the losses, metrics, learning rate and duration in seconds."""
        return pd.DataFrame(self.metadata["history"]).assign(**self.identity)

    @property
    def predictions(self) -> pd.DataFrame:
        """A table with one row per validation and test image: its `subset`, `label`, `probability` and `prediction`."""
        tables = [
            self._build_prediction_table(self._get_manifest(subset), probabilities, subset)
            for subset, probabilities in self.metadata["probabilities"].items()
        ]
        return pd.concat(tables, ignore_index=True)

    def get_images(self, subset: str) -> Dataset:
        """Select the images of one subset of the run's split.

        Args:
            subset: "train", "validation" or "test".

        Returns:
            A dataset of those images.

        Raises:
            InputError: If the run is from `load_run` and its images cannot be found.
        """
        return self.dataset.subset(self.split.subsets[subset])

    def predict(
        self, dataset: Dataset, subset: str = "external", view: View = None, view_seed: int = 0
    ) -> pd.DataFrame:
        """Classify each image of `dataset` at the run's threshold.

        Args:
            dataset: The images, which are resized by the run's method.
            subset: The value of the result's `subset` column.
            view: A transform to apply to batches of shape (batch, size, size, 1), with values from 0 to 255.
            view_seed: The seed for a random `view`.

        Returns:
            A table with one row per image and the columns of `predictions`.
        """
        probabilities = self.predict_probabilities(dataset, view, view_seed)
        return self._build_prediction_table(dataset.manifest, probabilities, subset)

    def predict_probabilities(self, dataset: Dataset, view: View = None, view_seed: int = 0) -> np.ndarray:
        """Compute the probability of pneumonia for each image of `dataset`, or load it from the cache.

        Args:
            dataset: The images, which are resized by the run's method.
            view: A transform to apply to batches of shape (batch, size, size, 1), with values from 0 to 255.
            view_seed: The seed for a random `view`.

        Returns:
            An array of shape (image_count,).
        """
        dataset = dataset.with_resize(self.resize)
        view_description = None if view is None else describe_view(view, self.model.input_shape[1])
        compute_probabilities = partial(self._compute_probabilities, dataset, view, view_seed)
        return self.load_or_compute(["probabilities", view_description, view_seed], dataset, compute_probabilities)

    def heat_maps(self, dataset: Dataset) -> np.ndarray:
        """Compute a signed Grad-CAM heat map for each image of `dataset`, or load it from the cache.

        Args:
            dataset: The images, which are resized by the run's method.

        Returns:
            An array of shape (image_count, height, width), at the resolution of the model's last feature map.
            Positive values are evidence for pneumonia.

        Raises:
            InputError: If the model is not a Functional or Sequential model with a feature map.
        """
        dataset = dataset.with_resize(self.resize)

        def compute_heat_maps() -> np.ndarray:
            return create_grad_cam(self.model)(dataset.pixels(self.model.input_shape[1]))

        return self.load_or_compute("grad-cam", dataset, compute_heat_maps)

    def load_or_compute(self, key: object, dataset: Dataset, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Cache an array in the run's directory.

        Args:
            key: A JSON-compatible value that identifies the computation.
            dataset: The images on which the result depends.
            compute: The function to call on a cache miss.

        Returns:
            The cached or newly computed array.
        """
        name = f"runs/{self.id}/{compute_hash(key, dataset.pixel_keys)}.npy"
        return load_or_create_array(name, lambda file: np.save(file, compute()))

    def _compute_probabilities(self, dataset: Dataset, view: View, view_seed: int) -> np.ndarray:
        if parts := split_frozen_backbone(self.model):  # other runs with this backbone share the cached features
            backbone, head = parts
            [features] = FeatureCache(backbone, dataset, [(view, view_seed)]).load()
            return predict_rows(head, features, np.arange(len(dataset)))

        image_size, channel_count = self.model.input_shape[2:]
        pixels = dataset.pixels(image_size)
        predict_images = create_fast_predictor(self.model, str(self.directory), len(dataset))
        probabilities = []
        with create_progress_bar("predicting", len(dataset)) as progress_bar:
            for images in iterate_view_chunks(pixels, view, channel_count, view_seed):
                probabilities.append(predict_images(images)[:, 0])
                progress_bar.update(len(images))
        return np.concatenate(probabilities)

    def _get_manifest(self, subset: str) -> pd.DataFrame:
        return self.get_images(subset).manifest

    def _build_prediction_table(self, manifest: pd.DataFrame, probabilities: np.ndarray, subset: str) -> pd.DataFrame:
        return build_prediction_table(manifest, probabilities, self.threshold, subset=subset, **self.identity)


class JobRun(Run):
    """A run together with the job that trained it. `is_reused` says whether it came from the cache."""

    def __init__(self, job: Job, directory: Path, is_reused: bool) -> None:
        super().__init__(directory)
        self.job = job
        self.is_reused = is_reused

    def __repr__(self) -> str:
        return f"Run({self.id}: {self.job})"

    @property
    def identity(self) -> dict[str, Any]:
        """The job's `model`, `split` and `seed`."""
        return self.job.identity

    @property
    def dataset(self) -> Dataset:
        """The job's dataset."""
        return self.job.dataset

    @property
    def split(self) -> Split:
        """The job's split."""
        return self.job.split

    @cached_property
    def threshold(self) -> float:
        """The recipe's threshold, or the result of its threshold function for this run."""
        threshold = self.job.recipe.threshold
        return round_probability(threshold(self)) if callable(threshold) else float(threshold)

    def load_model(self) -> keras.Model:
        """Build the job's model and load the trained weights."""
        path = self.directory / "model.keras"
        model = self.job.build_network()
        rebuilt_variable_ids = {id(variable) for variable in self.job.build_network().trainable_variables}
        if any(id(variable) in rebuilt_variable_ids for variable in model.trainable_variables):
            # `build_model` returns shared layers, and the next job must not start from this run's weights.
            custom_objects = {type(layer).__name__: type(layer) for layer in flatten_layers(model)}
            return keras.saving.load_model(path, custom_objects, compile=False)
        model.load_weights(path)
        return model

    def update_metadata(self, **study_fields: Any) -> None:
        """Store what the cache key omits, such as names and the threshold, so that `load_run` needs no job."""
        images = {
            subset: self._get_manifest(subset)[STORED_IMAGE_COLUMNS].to_dict("list") for subset in self.split.subsets
        }
        fields = self.identity | study_fields
        fields |= {"threshold": self.threshold, "load_arguments": self.dataset.load_arguments, "images": images}
        # Convert to JSON types, so that the fields can be compared with the stored ones.
        fields = json.loads(json.dumps(fields, default=lambda value: np.asarray(value).tolist()))
        metadata = self.metadata | fields
        if metadata != self.metadata:
            self.metadata = metadata
            with suppress(OSError), acquire_lock(self.directory / "run.json"):  # a shared cache may be read-only
                _write_metadata(self.directory, metadata)

    @property
    def latency_ms(self) -> float:
        """The median time that `model` takes for one decoded image on this machine's CPU. It is measured once."""
        key = ["latency", platform.node(), keras.__version__]
        single_image = self.dataset.subset(np.arange(1))
        [latency] = self.load_or_compute(
            key, single_image, lambda: np.array([_measure_latency_ms(self.job, single_image)])
        )
        return float(latency)

    def describe(self) -> dict[str, Any]:
        """Return the run's row of `models.csv`."""
        return self.identity | {
            "parameters": self.metadata["parameters"],
            "trainable_parameters": self.metadata["trainable_parameters"],
            "file_bytes": (self.directory / "model.keras").stat().st_size,
            "threshold": self.threshold,
            "epochs": len(self.history),
            "resize": self.resize,
            "precision": self.metadata["precision"],
            "training_seconds": round(self.history.seconds.sum(), 1),
            "latency_ms": self.latency_ms,
            "trained_on": self.metadata.get("device", ""),
            "weights": self.metadata.get("weights", ""),
            "processor": self.metadata["processor"],
            "versions": self.metadata["versions"],
            "role": self.job.role,
            **self.job.settings,
        }
