"""`Dataset.to_tf_dataset`."""

import numpy as np
import pytest

from pneumo_keras.messages import InputError


def test_to_tf_dataset_yields_rows_in_order(demo):
    rows = np.array([300, 5, 17])
    batches = list(demo.to_tf_dataset(rows, image_size=16, batch_size=2).as_numpy_iterator())
    images, labels = map(np.concatenate, zip(*batches, strict=True))
    assert len(batches) == 2
    assert images.dtype == np.float32
    np.testing.assert_array_equal(images, demo.pixels(16)[rows, ..., None].repeat(3, axis=-1))
    assert labels.tolist() == [[1], [0], [0]]


def test_to_tf_dataset_shuffles_image_label_pairs_each_epoch(demo):
    dataset = demo.to_tf_dataset(image_size=16, batch_size=len(demo), shuffle=True, channels=1, seed=0)
    images, labels = next(dataset.as_numpy_iterator())
    _, second_epoch_labels = next(dataset.as_numpy_iterator())
    assert not np.array_equal(labels, second_epoch_labels)
    expected_pairs = sorted(zip(demo.pixels(16).sum(axis=(1, 2)), demo.manifest.label, strict=True))
    assert sorted(zip(images.sum(axis=(1, 2, 3)), labels[:, 0], strict=True)) == expected_pairs


@pytest.mark.parametrize("options", [{"rows": [999]}, {"rows": [0], "drop_remainder": True}, {"batch_size": 0}])
def test_to_tf_dataset_error_names_invalid_argument(demo, options):
    with pytest.raises(InputError, match=next(iter(options))):
        demo.to_tf_dataset(**options)
