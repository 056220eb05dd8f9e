"""The feature cache: a frozen backbone processes each view of each image once, for all epochs, seeds and splits."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import keras
import numpy as np

from pneumo_keras.data import Dataset
from pneumo_keras.progress import create_progress_bar
from pneumo_keras.storage.cache import build_npy_header, ensure_cache_entry, resolve_cache_path
from pneumo_keras.storage.hashing import compute_hash
from pneumo_keras.training.backbones.views import CHUNK_SIZE, View, iterate_view_chunks
from pneumo_keras.training.cache_key import describe_layer, describe_view
from pneumo_keras.training.description import describe
from pneumo_keras.training.inference import create_fast_predictor

ViewSample = tuple[View, int]  # a view, and the sample index that seeds its random numbers


def enumerate_view_samples(views: Sequence[View]) -> list[ViewSample]:
    """Pair each view with the number of its earlier occurrences, so that a repeated random view is sampled anew."""
    descriptions = [describe(view) for view in views]
    return [(view, descriptions[:index].count(descriptions[index])) for index, view in enumerate(views)]


def get_feature_dtype(backbone: keras.Model) -> np.dtype:
    """Return the storage dtype: float32 for feature vectors, and float16 for feature maps, which take gigabytes."""
    return np.dtype("float16" if len(backbone.output_shape) > 2 else "float32")


class FeatureCache:
    """The outputs of `backbone` for `dataset`, in one `.npy` file per view sample.

    A file's name is a hash of the backbone, the images and the view sample. Rows are only appended, so the file's size
    shows where to resume after an interruption or a full disk.
    """

    def __init__(self, backbone: keras.Model, dataset: Dataset, view_samples: Sequence[ViewSample]) -> None:
        self.backbone = backbone
        self.dataset = dataset
        self.view_samples = view_samples
        self.dtype = get_feature_dtype(backbone)
        feature_shape = backbone.output_shape[1:]
        self.bytes_per_row = math.prod(feature_shape) * self.dtype.itemsize
        self.header = build_npy_header((len(dataset), *feature_shape), self.dtype)
        self.image_size, self.channel_count = backbone.input_shape[2:]
        self.backbone_key = compute_hash(describe_layer(backbone, self.image_size, self.channel_count))
        self.entry_names = self._compute_entry_names()

    @property
    def paths(self) -> list[Path]:
        """The file of each view sample."""
        return [resolve_cache_path(name, self._is_complete) for name in self.entry_names]

    def load(self) -> list[np.ndarray]:
        """Compute any missing rows, and return a read-only memory map for each view sample, in manifest order."""
        paths = [
            ensure_cache_entry(name, self._is_complete, partial(self._write_missing_rows, index))
            for index, name in enumerate(self.entry_names)
        ]
        return [np.load(path, mmap_mode="r") for path in paths]

    def _compute_entry_names(self) -> list[str]:
        base_key = compute_hash(self.backbone_key, self.dataset.pixel_keys)
        views_by_id = {id(view): view for view, _ in self.view_samples}
        descriptions = {view_id: describe_view(view, self.image_size) for view_id, view in views_by_id.items()}
        keys = [
            compute_hash(base_key, descriptions[id(view)], sample_index if view else 0)
            for view, sample_index in self.view_samples
        ]
        return [f"features/{key}.npy" for key in keys]

    def _count_cached_rows(self, path: Path) -> int:
        """Count the rows in the complete chunks of `path`."""
        if not path.exists():
            return 0
        row_count = max(0, path.stat().st_size - len(self.header)) // self.bytes_per_row
        if row_count >= len(self.dataset):
            return len(self.dataset)
        return row_count - row_count % CHUNK_SIZE

    def _is_complete(self, path: Path) -> bool:
        return self._count_cached_rows(path) == len(self.dataset)

    def _write_missing_rows(self, index: int, path: Path) -> None:
        view, sample_index = self.view_samples[index]
        pixels = self.dataset.pixels(self.image_size)
        missing_row_count = sum(len(pixels) - self._count_cached_rows(entry) for entry in set(self.paths))
        extract_features = create_fast_predictor(self.backbone, self.backbone_key, missing_row_count)
        start_row = self._count_cached_rows(path)
        description = f"caching features, view {index + 1}/{len(self.view_samples)}"
        with path.open("ab") as file, create_progress_bar(description, len(pixels), initial=start_row) as progress_bar:
            if start_row:
                file.truncate(len(self.header) + start_row * self.bytes_per_row)
            else:
                file.truncate(0)
                file.write(self.header)
            for images in iterate_view_chunks(pixels, view, self.channel_count, sample_index, start_row):
                file.write(extract_features(images).astype(self.dtype).tobytes())
                progress_bar.update(len(images))
