"""Build a `tf.data.Dataset` from cached pixels. This is the only module of `data` that imports TensorFlow."""

import numpy as np
import tensorflow as tf


def build_tf_dataset(
    pixels: np.ndarray,
    labels: np.ndarray,
    rows: np.ndarray,
    batch_size: int,
    channels: int,
    shuffle: bool,
    seed: int | None,
    drop_remainder: bool,
) -> tf.data.Dataset:
    """Return batches of `rows` of the memory-mapped `pixels` and of `labels`. See `Dataset.to_tf_dataset`."""
    label_column = tf.constant(labels[:, None], tf.float32)
    batch_shape = (batch_size if drop_remainder else None, *pixels.shape[1:], channels)

    def read_images(indices: np.ndarray) -> np.ndarray:
        return np.stack([pixels[indices]] * channels, axis=-1)  # several times faster than tf.stack on the last axis

    @tf.autograph.experimental.do_not_convert
    def load_batch(batch_rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        images = tf.numpy_function(read_images, [batch_rows], tf.uint8, stateful=False)
        return tf.cast(tf.ensure_shape(images, batch_shape), tf.float32), tf.gather(label_column, batch_rows)

    dataset = tf.data.Dataset.from_tensor_slices(rows)
    if shuffle:
        dataset = dataset.shuffle(len(rows), seed)
    return dataset.batch(batch_size, drop_remainder).map(load_batch).prefetch(tf.data.AUTOTUNE)
