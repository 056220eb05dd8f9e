"""Read batches from the memory-mapped cache, in an order that depends only on the seed and the epoch."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import keras
import numpy as np
from sklearn.utils.class_weight import compute_class_weight

from pneumo_keras.training.distribution import get_min_batch_size


def resolve_class_weights(class_weights: bool | Mapping[int, float] | None, labels: np.ndarray) -> np.ndarray:
    """Return the loss weights of classes 0 and 1. As in Keras, a class that a mapping omits has weight 1."""
    if isinstance(class_weights, Mapping):
        return np.array([class_weights.get(label, 1) for label in (0, 1)], float)
    weights = np.ones(2)
    if class_weights:
        classes = np.unique(labels)
        weights[classes] = compute_class_weight("balanced", classes=classes, y=labels)
    return weights


class BatchDataset(keras.utils.PyDataset):
    """The batches of several epochs as one sequence of `(inputs, labels, sample_weights)`.

    Keras averages the replicas' mean losses and fails on an empty replica, so a batch that does not divide evenly is
    padded with repeated samples. `sample_weights` has two columns: the loss weight, and a mask that is 0 for padding.

    Args:
        arrays: A list with one input array per view, the labels, and the loss weights, all indexed by manifest row.
        rows: The row indices of the samples.
        batch_size: The global batch size.
        replica_count: The number of devices among which each batch is divided.
        epochs: The indices of the epochs.
        seed: The seed with which each epoch shuffles `rows` and samples one view of each. If it is None, the order
            is kept and the first view is used.
    """

    def __init__(
        self,
        arrays: tuple[Sequence[np.ndarray], np.ndarray, np.ndarray],
        rows: np.ndarray,
        batch_size: int,
        replica_count: int = 1,
        epochs: range = range(1),
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.views, self.labels, self.loss_weights = arrays
        self.rows = rows
        self.batch_size = batch_size
        self.replica_count = replica_count
        self.epochs = epochs
        self.seed = seed
        self.steps_per_epoch = math.ceil(len(rows) / batch_size)
        self._get_sample_order = lru_cache(maxsize=2)(self._compute_sample_order)

    def __len__(self) -> int:
        return self.steps_per_epoch * len(self.epochs)

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        epoch_index, step = divmod(index, self.steps_per_epoch)
        start = step * self.batch_size
        samples = self._get_sample_order(self.epochs[epoch_index])[start : start + self.batch_size]

        sample_count = len(samples)
        padded_count = max(math.ceil(sample_count / self.replica_count) * self.replica_count, get_min_batch_size())
        samples = np.resize(samples, (padded_count, 2))
        rows = samples[:, 0]
        mask = np.arange(padded_count) < sample_count

        inputs = np.stack([self.views[view_index][row] for row, view_index in samples.tolist()])
        labels = self.labels[rows, None].astype("float32")
        loss_weights = self.loss_weights[rows] * mask * (padded_count / sample_count)  # padding keeps the mean loss
        return inputs, labels, np.column_stack([loss_weights, mask]).astype("float32")

    def _compute_sample_order(self, epoch: int) -> np.ndarray:
        """Return the row index and view index of each sample, with shape (sample_count, 2)."""
        if self.seed is None:
            return np.column_stack([self.rows, np.zeros_like(self.rows)])
        generator = np.random.RandomState([self.seed, epoch])
        shuffled_rows = generator.permutation(self.rows)
        view_indices = generator.randint(len(self.views), size=len(self.rows))
        return np.column_stack([shuffled_rows, view_indices])


class InputPreprocessing(keras.Layer):
    """Convert cached uint8 grayscale images to float32 model inputs, and augment them in training.

    `augmentation` must be built already. It runs before the channel is repeated, which is a third of the work for RGB.
    """

    def __init__(self, augmentation: keras.Layer | None, channel_count: int) -> None:
        super().__init__()
        self.augmentation = augmentation
        self.channel_count = channel_count
        self.built = True

    def compute_output_spec(self, pixels: Any, training: bool = False) -> keras.KerasTensor:
        """Return the symbolic output without tracing the augmentation."""
        return keras.KerasTensor((*pixels.shape, self.channel_count))

    def call(self, pixels: Any, training: bool = False) -> Any:
        """Map `pixels` of shape (batch, height, width) to images of shape (batch, height, width, channel_count)."""
        images = keras.ops.cast(pixels, "float32")[..., None]
        if training and self.augmentation is not None:
            images = keras.ops.reshape(self.augmentation(images, training=True), (-1, *images.shape[1:]))
        return keras.ops.concatenate([images] * self.channel_count, axis=-1)
