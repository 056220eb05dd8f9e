"""The `Dataset` class: a manifest of labeled images, with cached access to their pixels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from PIL import Image

from pneumo_keras.data.images import read_files_with_progress, read_image
from pneumo_keras.data.kermany import is_kermany_dataset, is_kermany_test_set
from pneumo_keras.data.near_duplicates import HASH_VERSION, compute_perceptual_hash, group_near_duplicates
from pneumo_keras.data.pixels import DECODER_VERSION
from pneumo_keras.data.resizing import validate_resize_method
from pneumo_keras.data.summaries import format_load_summary
from pneumo_keras.messages import InputError, require_at_least
from pneumo_keras.storage.cache import build_npy_header, load_or_create_array
from pneumo_keras.storage.hashing import compute_hash

CLASSES = ("normal", "pneumonia")  # indexed by label
CLASS_MEANS_FILE_NAME = "class-means.png"
CLASS_MEAN_SIZE = 224
MIN_PATIENTS_PER_MEAN = 10  # the mean image of fewer patients could identify one
PIXEL_CACHE_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """An immutable collection of labeled images. Create one with `load_dataset`.

    Attributes:
        root: The directory that the manifest's paths are relative to.
        manifest: One row per image. The main columns are `image` (a unique name), `path`, `label` (1 for
            pneumonia), `kind` (the etiology), `folder` (the predefined split: "train", "val", "test" or ""),
            `patient`, `patient_source`, `group` (shared by images with the same patient or content), `sha256`,
            `bytes`, `width`, `height` and `mode`.
        is_demo: Whether the images are the package's synthetic ones.
        is_recorded: Whether `root` contains only a saved manifest, so that paths and pixels are unavailable.
        column_names: The label table's column name for each role.
        label_selection: A description of the label values that the user selected as pneumonia and normal, if any.
        resize: The resize method of `pixels`.
        subset_of: For the result of `subset`, the parent dataset and the selected row indices.
        load_arguments: The arguments with which `load_dataset` loads this dataset again.
    """

    root: Path
    manifest: pd.DataFrame
    is_demo: bool = False
    is_recorded: bool = False
    column_names: Mapping[str, str] = field(default_factory=dict)
    label_selection: str = ""
    resize: str = "fast"
    subset_of: "tuple[Dataset, np.ndarray] | None" = None
    load_arguments: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.manifest)

    def __repr__(self) -> str:
        return f"Dataset({self.description})"

    @cached_property
    def fingerprint(self) -> str:
        """A hash of each image's content, label, predefined split and patient."""
        return compute_hash(self.manifest[["sha256", "label", "folder", "patient"]].to_numpy().tolist())

    @property
    def paths(self) -> list[Path]:
        """The path of each image file, in manifest order."""
        self.require_images()
        return [self.root / path for path in self.manifest.path]

    @property
    def pixel_keys(self) -> list[str]:
        """A cache key for each image, which changes whenever its decoded pixels may."""
        self.require_images()
        checksums = self.manifest.sha256
        keys = checksums.where(self.manifest.is_decoder_independent, checksums + f"-{DECODER_VERSION}")
        if self.resize != "fast":
            keys = keys + f"-{self.resize}"
        return keys.tolist()

    @property
    def has_patient_id(self) -> pd.Series:
        """A boolean mask of the images whose patient is known."""
        return self.manifest.patient_source.fillna("") != ""

    @property
    def has_official_split(self) -> bool:
        """Whether the dataset has a predefined test set."""
        return bool((self.manifest.folder == "test").any())

    @property
    def main_split(self) -> str:
        """The default split name: "official" if there is a predefined test set, and otherwise "grouped"."""
        return "official" if self.has_official_split else "grouped"

    @cached_property
    def is_kermany(self) -> bool:
        """Whether this is the complete Kermany dataset, original or resized."""
        return is_kermany_dataset(self.manifest)

    @property
    def is_public(self) -> bool:
        """Whether the file names are public, and therefore cannot identify a patient."""
        return self.is_demo or self.is_kermany or is_kermany_test_set(self.manifest)

    @property
    def is_resized(self) -> bool:
        """Whether all images have the same width, height, shorter side or longer side. Original radiographs do not."""
        sizes = self.manifest[["width", "height"]]
        dimensions = (sizes.width, sizes.height, sizes.min(axis=1), sizes.max(axis=1))
        return any(dimension.nunique() == 1 for dimension in dimensions)

    @property
    def description(self) -> str:
        """A short description, such as "5,856 Kermany radiographs (a copy resized to 224 x 224)"."""
        if self.is_demo:
            text = "synthetic images"
        elif self.is_kermany:
            text = "Kermany radiographs"
        elif is_kermany_test_set(self.manifest):
            text = "radiographs of Kermany's test folder"
        else:
            text = "images"
        unique_sizes = self.manifest[["width", "height"]].drop_duplicates()
        if len(unique_sizes) == 1:
            width, height = unique_sizes.iloc[0]
            text += f" (a copy resized to {width} x {height})"
        elif self.is_resized:
            text += " (a resized copy)"
        return f"{len(self):,} {text}"

    @property
    def load_summary(self) -> str:
        """The counts of labels, patients and predefined splits, and where each was read from."""
        return format_load_summary(self.manifest, self.column_names, self.label_selection)

    def count_patients(self, rows: pd.DataFrame) -> int | None:
        """Count the known patients in part of the manifest.

        Args:
            rows: Rows of `manifest`, with their original index.

        Returns:
            The number of distinct known patients, or None if `rows` has images and none has a known patient.
        """
        known_patients = rows.patient[self.has_patient_id[rows.index]]
        if known_patients.empty and not rows.empty:
            return None
        return known_patients.nunique()

    def subset(self, rows: np.ndarray) -> "Dataset":
        """Select images by row.

        Args:
            rows: Row indices of the manifest, such as `split.test`.

        Returns:
            A dataset whose rows are renumbered from 0. It reads its pixels from this dataset's cache.
        """
        return replace(self, manifest=self.manifest.loc[rows].reset_index(drop=True), subset_of=(self, rows))

    def with_resize(self, method: str) -> "Dataset":
        """Return the same images with another resize method.

        Args:
            method: "fast", "antialiased", "bilinear" or "nearest".

        Raises:
            InputError: If `method` is none of those.
        """
        validate_resize_method(method)
        if method == self.resize:
            return self
        if self.subset_of is None:
            return replace(self, resize=method)
        parent, rows = self.subset_of
        return replace(self, resize=method, subset_of=(parent.with_resize(method), rows))

    def require_images(self) -> None:
        """Raise InputError if only a saved manifest is available, without the image files."""
        if self.is_recorded:
            raise InputError(
                "This step needs images, and recorded data contains only their metadata. "
                'Set `data` to a directory of images, or to "demo".'
            )

    def pixels(self, size: int = 224) -> np.ndarray:
        """Return all images as one array. The files are decoded once, and then memory-mapped from the cache.

        Args:
            size: The width and height to resize to, with the method `resize`.

        Returns:
            A read-only uint8 array of shape (image_count, size, size), in manifest order. A subset returns a copy.

        Raises:
            InputError: If a file cannot be decoded, or if `is_recorded` is true.
        """
        if self.subset_of is not None:
            parent, rows = self.subset_of
            return parent.pixels(size)[rows]

        def write_pixels(file: BinaryIO) -> None:
            file.write(build_npy_header((len(self), size, size), np.dtype(np.uint8)))
            read = partial(read_image, size=size, resize=self.resize)
            for image in read_files_with_progress(read, self.paths, f"decoding at {size} px"):
                file.write(image.tobytes())

        key = compute_hash(PIXEL_CACHE_VERSION, size, self.pixel_keys)
        return load_or_create_array(f"images/{key}.npy", write_pixels)

    def to_tf_dataset(
        self,
        rows: ArrayLike | None = None,
        image_size: int = 224,
        batch_size: int = 32,
        shuffle: bool = False,
        *,
        channels: int = 3,
        seed: int | None = None,
        drop_remainder: bool = False,
    ) -> Any:
        """Return a batched, prefetching `tf.data.Dataset` of `(images, labels)` for `Model.fit`.

        Images are float32 from 0 to 255, of shape (batch, image_size, image_size, channels). Labels are float32 of
        shape (batch, 1), with 1 for pneumonia. The files are decoded once, and then read from the cache.

        Args:
            rows: Row indices of the manifest, such as `split.train`, or a boolean mask. Default: all rows.
            image_size: The width and height to resize to.
            batch_size: The global batch size.
            shuffle: Whether each epoch draws a new order. Otherwise the order is that of `rows`.
            channels: How many times to repeat the grayscale channel.
            seed: The seed of the order. Default: derived from Keras's global seed.
            drop_remainder: Whether to omit a last, smaller batch. Keras fails under `MirroredStrategy` on a batch
                that leaves a device without an image.

        Raises:
            InputError: If `rows` is empty or out of range, or a size is below 1.
        """
        from pneumo_keras.data.tf_dataset import build_tf_dataset  # imports TensorFlow

        require_at_least(1, image_size=image_size)
        require_at_least(1, batch_size=batch_size)
        require_at_least(1, channels=channels)
        indices = np.arange(len(self))
        if rows is not None:
            try:
                indices = indices[np.asarray(rows)]
            except IndexError as error:
                raise InputError(f"rows must select among the dataset's {len(self)} rows: {error}.") from error
        min_row_count = batch_size if drop_remainder else 1
        if indices.ndim != 1 or len(indices) < min_row_count:
            raise InputError(f"rows of shape {indices.shape} give no batch of batch_size={batch_size}.")
        pixels = self.pixels(image_size)
        labels = self.manifest.label.to_numpy()
        return build_tf_dataset(pixels, labels, indices, batch_size, channels, shuffle, seed, drop_remainder)

    @cached_property
    def near_duplicate_groups(self) -> np.ndarray:
        """A number per image, shared by identical, resized, recompressed and padded copies. It needs the pixels."""

        def write_groups(file: BinaryIO) -> None:
            hashes = np.array([compute_perceptual_hash(image) for image in self.pixels()])
            np.save(file, group_near_duplicates(hashes))

        key = compute_hash("near-duplicates", HASH_VERSION, self.pixel_keys)
        return np.array(load_or_create_array(f"images/{key}.npy", write_groups))

    @cached_property
    def class_means(self) -> np.ndarray:
        """The mean image of each class, as uint8 of shape (2, 224, 224). All zero if a class has under 10 patients."""
        if self.is_recorded:
            with Image.open(self.root / CLASS_MEANS_FILE_NAME) as image:
                return np.array(np.split(np.asarray(image), len(CLASSES)))
        if self.manifest.groupby("label").group.nunique().min() < MIN_PATIENTS_PER_MEAN:
            return np.zeros((len(CLASSES), CLASS_MEAN_SIZE, CLASS_MEAN_SIZE), "uint8")
        pixels = self.pixels(CLASS_MEAN_SIZE)
        labels = self.manifest.label.to_numpy()[:, None, None]
        means = [pixels.mean(axis=0, where=labels == label) for label in range(len(CLASSES))]
        return np.round(means).astype("uint8")
